from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import field

from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.lowering.budget.request import parse_budgets
from devir.lowering.framework.passes import Pass
from devir.lowering.placement.flow import CREATIONS, Site, sites_of
from devir.lowering.placement.solver.workload import Workload

# How far a boundary may move from its proportional place, as a share of all the weights.
_LEEWAY = 0.1


class SpreadLayers(Pass, name="spread-layers"):
    """Deals the open ops that read weights to GPUs, in program order and in proportion to their `rooms`.

    Each entry of `rooms` is `device=amount`, for weights alone. A boundary goes where the fewest bytes cross
    it, as long as that overfills no GPU. `--assign-devices` then places the other ops.
    """

    rooms: Mapping[str, str] = field(default_factory=dict)

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        rooms, sites = parse_budgets(self.rooms), sites_of(function)
        nbytes = Workload(function, sites).nbytes
        for site in sites:
            if site.device in rooms:
                rooms[site.device] -= sum(nbytes[weight] for weight in _weights(site))
        rooms = {device: max(room, 1) for device, room in rooms.items()}
        readers = [site for site in sites if site.device is None and _weights(site)]
        loads = _loads(readers, nbytes, with_tables=True)
        if not rooms or not readers:
            return
        if sum(loads) > sum(rooms.values()) or max(loads) > max(rooms.values()):
            loads = _loads(readers, nbytes, with_tables=False)  # They will stay on the host.
        before, crossing = [0, *itertools.accumulate(loads)], _crossing(sites, nbytes)
        start, left = 0, sum(rooms.values())
        for device, room in rooms.items():
            share = (before[-1] - before[start]) * room // left
            left -= room
            end = len(readers)
            if left:
                leeway = int(_LEEWAY * before[-1])
                low = max(before[start] + share - leeway, before[-1] - left)
                high = before[start] + min(share + leeway, room)
                ends = range(start, len(readers) + 1)
                goal = before[start] + share
                near = ends[
                    bisect.bisect_left(before, low, start) - start : bisect.bisect(before, high) - start
                ]
                widths = [*(crossing[site] for site in readers), 0]
                end = min(near or ends, key=lambda at: (bool(near) and widths[at], abs(before[at] - goal)))
            for site in readers[start:end]:
                site.place(device)
            start = end


def _weights(site: Site) -> list[Site]:
    return [each for each in site.inputs if each.rank and each.name in ("devir.weight", "devir.constant")]


def _loads(readers: Sequence[Site], nbytes: Mapping[Site, int], with_tables: bool) -> list[int]:
    """The bytes of the weights that each op is the first to read."""
    seen: set[Site] = set()
    loads = []
    for site in readers:
        fresh = set(_weights(site)) - seen if with_tables or site.name != "devir.gather" else set()
        loads.append(sum(nbytes[weight] for weight in fresh))
        seen |= fresh
    return loads


def _crossing(sites: Sequence[Site], nbytes: Mapping[Site, int]) -> dict[Site, int]:
    """The bytes that are computed before each op, and read by it or later."""
    positions = {site: position for position, site in enumerate(sites)}
    changes = [0] * (len(sites) + 1)
    for site in sites:
        if site.users and site.name not in CREATIONS:
            changes[positions[site] + 1] += nbytes[site]
            changes[positions[site.users[-1]] + 1] -= nbytes[site]
    return dict(zip(sites, itertools.accumulate(changes), strict=False))
