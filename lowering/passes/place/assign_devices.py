from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from devir.dialect.function.state import state_names, writes_of
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.placement.defaults import close_boundaries, sync_open_boundaries
from devir.lowering.placement.flow import Site, device_in, sites_of
from devir.lowering.placement.solver.cost_model import CostModel
from devir.lowering.placement.solver.objective import fewest_bytes, is_free, least_time
from devir.lowering.placement.solver.propagation import follow_users, propagate
from devir.lowering.placement.solver.workload import Workload
from devir.runtime.device import CPU, Device, get_default_device


class AssignDevices(Pass, name="assign-devices"):
    """Gives each open op a device, so that the fewest bytes are copied or the least time is taken.

    The result is optimal for two devices, and a local optimum for more. Where it makes no difference, an op
    runs beside its operands. The candidates are `devices`, or else those that the function names and, for
    `objective=time`, the CPU. `calibration` is a file of figures for the cost model.

        %0 = "devir.add"(%x, %y) : (!gpu, !gpu) -> tensor<4xf32>

    becomes

        %0 = "devir.add"(%x, %y) : (!gpu, !gpu) -> !gpu
    """

    stable = True
    objective: Literal["bytes", "time"] = "bytes"
    devices: tuple[Device, ...] = ()
    calibration: str = ""

    def run(self, module: Module) -> None:
        model = CostModel.load(self.calibration)
        close_boundaries(module, get_default_device())
        homes = _stated_homes(module)
        # The first function to place a piece of state decides for all, so those that write come first.
        for function in sorted(module.functions(), key=lambda function: not writes_of(function)):
            sites = sites_of(function)
            names = {function.arguments[position]: name for position, name in state_names(function).items()}
            states = {site: names[site.value] for site in sites if site.value in names}
            for site, name in states.items():
                if site.device is None and name in homes:
                    site.place(homes[name])
            chosen = self._choose(function, sites, model)
            follow_users(sites, chosen)
            _follow_writes(function, sites, chosen)
            for site in sites:
                if site.device is None:
                    site.place(chosen[site])
            homes |= {name: site.device for site, name in states.items() if site.device}
        sync_open_boundaries(module)

    def _choose(self, function: func.FuncOp, sites: Sequence[Site], model: CostModel) -> dict[Site, Device]:
        named = list(dict.fromkeys(site.device for site in sites if site.device))
        candidates = self._candidates(named)
        fallback = get_default_device() if get_default_device() in candidates else candidates[0]
        chosen = {
            site: device if site.device or device in candidates else fallback
            for site, device in propagate(sites, fallback).items()
        }
        if len(candidates) == 1 or not any(map(is_free, sites)):
            return chosen

        devices, workload = list(dict.fromkeys(candidates + named)), Workload(function, sites)
        if self.objective == "bytes":
            problem = fewest_bytes(sites, devices, workload)
        else:
            problem = least_time(sites, devices, workload, model)
        labels = problem.solve([devices.index(chosen[site]) for site in sites], range(len(candidates)))
        return {site: devices[label] for site, label in zip(sites, labels, strict=True)}

    def _candidates(self, named: list[Device]) -> list[Device]:
        if self.devices:
            return list(dict.fromkeys(device.resolved() for device in self.devices))
        # A device that nothing is on can only add copies, but it may save time.
        unnamed = [CPU] if self.objective == "time" and CPU not in named else []
        return named + unnamed or [get_default_device()]


def _follow_writes(function: func.FuncOp, sites: Sequence[Site], chosen: dict[Site, Device]) -> None:
    """Open state that is only overwritten goes where its new value is."""
    if writes := writes_of(function):
        by_value, returned = (
            {site.value: site for site in sites},
            function.entry_block.operations[-1].operands,
        )
        for result, position in writes.items():
            if (target := by_value[function.arguments[position]]).device is None and not target.users:
                chosen[target] = chosen[by_value[returned[result]]]


def _stated_homes(module: Module) -> dict[str, Device]:
    return {
        name: device
        for function in module.functions()
        for position, name in state_names(function).items()
        if (device := device_in(function.arguments[position].type))
    }
