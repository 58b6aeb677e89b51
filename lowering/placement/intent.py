"""Follows the devices that a program and its user state, as eager PyTorch would, to where they disagree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from devir.dialect.diagnostics import Diagnostic, module_path_of
from devir.lowering.placement import flow
from devir.lowering.placement.flow import COPY, CREATIONS, Site
from devir.lowering.placement.request import Request, prefixes
from devir.runtime.device import Device

_DATA = ("devir.weight", "devir.constant")


@dataclass(frozen=True, slots=True)
class Home:
    """Where a tensor is meant to be, and the site that put it there."""

    device: Device | None
    origin: Site
    # Whether the program states it, as opposed to the request.
    firm: bool
    # The entry of `device_map` under which it is made. A tensor that leaves its entry moves as needed.
    entry: str | None = None


class Intent:
    """`pins` has the device that each open op is meant to have, where one is; `mismatches` has the errors.

    Under a request, arguments go wherever they are needed. An op follows its operands if they all stem
    from the program's own moves and factories, and else runs where the request says.
    """

    def __init__(self, sites: Sequence[Site], request: Request | None = None) -> None:
        self.pins: dict[Site, Device] = {}
        self.mismatches: list[Diagnostic] = []
        self._request = request
        # Fills, ranges and what is computed from them alone have none: they suit any device.
        self._homes: dict[Site, Home] = {}
        for site in sites:
            self._visit(site)

    def _visit(self, site: Site) -> None:
        entry = self._entry(site)
        asked = self._request.device_for(entry) if self._request else None
        stated = site.device and site.device.resolved()
        if not site.name:
            firm = stated is not None and self._request is None
            self._homes[site] = Home(stated if firm else None, site, firm)
            return
        if site.name in CREATIONS:
            if stated or (asked and site.rank and site.name in _DATA):
                self._homes[site] = Home(stated or asked, site, stated is not None, entry)
            return
        if stated and site.name == COPY:
            self._homes[site] = Home(stated, site, True, entry)
            return

        operands = self._operands(site, entry)
        firm_homes = [home for home in operands.values() if home.firm]
        places = (home.device for home in firm_homes if home.device)
        followed = min(places, key=lambda place: place.is_cpu, default=None)
        follows = followed is not None and len(firm_homes) == len(operands)
        device = stated or (followed if follows else asked)
        expected = device or followed
        if stated:
            operands |= _stated_operands(operands)
        if site.name != COPY and any(home.firm and home.device != expected for home in operands.values()):
            self.mismatches.append(self._mismatch(site, expected, operands, entry))
        device = device or self._beside_weight(site)
        if device and not stated:
            self.pins[site] = device
        if follows or (stated and self._request is None):
            origin = next((home.origin for home in firm_homes if home.device == device), site)
            self._homes[site] = Home(device, origin, True, entry)
        elif operands or stated:
            self._homes[site] = Home(device, site, False, entry)

    def _entry(self, site: Site) -> str | None:
        if self._request is None or not self._request.device_map:
            return None
        return self._request.entry(module_path_of(site.value.location))

    def _operands(self, site: Site, entry: str | None) -> dict[Site, Home]:
        """The inputs that have a say in the op's device."""
        homes = {source: home for source in site.inputs if (home := self._homes.get(source))}
        tensors = {source: home for source, home in homes.items() if not source.is_host_scalar(home.device)}
        if tensors or site.rank or (site.device and not site.device.is_cpu):
            homes = tensors
        return {
            source: home if home.entry == entry else replace(home, firm=False)
            for source, home in homes.items()
        }

    def _beside_weight(self, site: Site) -> Device | None:
        """An op that `device_map` does not cover stays with a pinned weight of its own submodules."""
        for source in site.inputs:
            if source.name == "devir.weight" and (home := self._homes.get(source)) and home.entry:
                owners = prefixes(module_path_of(source.value.location))
                if module_path_of(site.value.location) in owners:
                    return home.device
        return None

    def _mismatch(
        self, site: Site, device: Device | None, operands: dict[Site, Home], entry: str | None
    ) -> Diagnostic:
        notes, strays = [], []
        for position, operand in enumerate(site.value.owner.operands):
            source = next((source for source in operands if source.value == operand), None)
            if source is None:
                continue
            home = operands[source]
            if home.firm:
                where, cause = home.origin.value.location, _cause(home.origin)
                message = f"operand {position} is on {home.device} because of {cause}"
                if home.device != device:
                    strays.append(f"operand {position} is on {home.device}")
            elif self._request and not site.device and self._request.device_for(entry):
                where, cause = source.value.location, self._request.describe(entry)
                message = f"operand {position} is on {self._request.device_for(entry)} because of {cause}"
            else:
                continue
            notes.append(Diagnostic.note(where, message))
        path = module_path_of(site.value.location)
        message = (
            f"'{site.name}' op{f' in {path}' if path else ''} runs on {device}, but {' and '.join(strays)}; "
            f'move {"it" if len(strays) == 1 else "them"} with .to("{device}"), '
            'or have copies inserted (copies="insert", --insert-device-copies)'
        )
        return Diagnostic.error(site.value.location, message, notes)


def _stated_operands(operands: dict[Site, Home]) -> dict[Site, Home]:
    """Where the program states both ends of a use, no request excuses a difference."""
    return {
        source: replace(home, device=source.device.resolved(), firm=True)
        for source, home in operands.items()
        if source.device and not home.firm and not source.is_host_scalar(source.device)
    }


def _cause(origin: Site) -> str:
    if not origin.name:
        return flow.describe_value(origin.value)
    return f"this {flow.describe_op(origin.value.owner.operation)}"
