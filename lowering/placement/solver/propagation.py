"""The greedy placement: an op runs where its operands are."""

from __future__ import annotations

from collections.abc import Sequence

from devir.lowering.placement.flow import CREATIONS, Site
from devir.runtime.device import Device


def propagate(sites: Sequence[Site], fallback: Device) -> dict[Site, Device]:
    """A device for every site. An op whose operands give no lead follows its first user, else `fallback`."""
    chosen: dict[Site, Device] = {}
    for site in sites:
        leads = [
            chosen[source]
            for source in site.inputs
            if source in chosen and not (site.rank and source.is_host_scalar(chosen[source]))
        ]
        if device := site.device or min(leads, key=lambda lead: lead.is_cpu, default=None):
            chosen[site] = device
    for site in reversed(sites):
        if site not in chosen:
            chosen[site] = chosen[site.users[0]] if site.users else fallback
    return chosen


def follow_users(sites: Sequence[Site], chosen: dict[Site, Device]) -> None:
    """Put each open fill, range and constant where it is first used."""
    for site in sites:
        if site.device is None and site.name in CREATIONS and site.users:
            chosen[site] = chosen[site.users[0]]
