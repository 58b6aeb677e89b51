"""States a function's placement as a `Problem`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from devir.lowering.placement.flow import CREATIONS, Site
from devir.lowering.placement.solver.cost_model import CostModel
from devir.lowering.placement.solver.problem import Problem
from devir.lowering.placement.solver.workload import Work, Workload
from devir.runtime.device import Device


def is_free(site: Site) -> bool:
    """Whether its device is a real choice. A constant simply goes wherever it is used."""
    return site.device is None and site.name not in CREATIONS


def fewest_bytes(sites: Sequence[Site], devices: Sequence[Device], workload: Workload) -> Problem:
    """Among placements that copy equally many bytes, the one with fewer copies is the better."""
    byte = len(sites) * len(devices)  # outweighs any number of copies
    moving = [[workload.nbytes[site] * byte + 1] * len(devices) for site in sites]
    return _problem(sites, [[0] * len(devices)] * len(sites), moving)


def least_time(
    sites: Sequence[Site], devices: Sequence[Device], workload: Workload, model: CostModel
) -> Problem:
    @functools.cache
    def running(work: Work | None) -> list[int]:
        return [model.run_time(work, device) if work else 0 for device in devices]

    @functools.cache
    def moving(nbytes: int) -> list[int]:
        return [model.copy_time(nbytes, device) for device in devices]

    return _problem(
        sites,
        [running(workload.work(site)) for site in sites],
        [moving(workload.nbytes[site]) for site in sites],
    )


def _problem(sites: Sequence[Site], running: list[list[int]], moving: list[list[int]]) -> Problem:
    numbers = {site: number for number, site in enumerate(sites)}
    readers = [[] if site.name in CREATIONS else [numbers[user] for user in site.users] for site in sites]
    return Problem(list(map(is_free, sites)), readers, running, moving)
