from __future__ import annotations

from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.lowering.base import Pass
from devir.lowering.placement.defaults import close_boundaries
from devir.lowering.placement.flow import sites_of
from devir.lowering.placement.propagation import follow_users, propagate
from devir.runtime.device import get_default_device


class AssignDevices(Pass, name="assign-devices"):
    """Gives each open op a device: that of its operands, else that of its users, else the default."""

    stable = True
    objective: str = "bytes"
    devices: tuple[str, ...] = ()
    calibration: str = ""

    def run(self, module: Module) -> None:
        close_boundaries(module, get_default_device())
        super().run(module)

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        sites = sites_of(function)
        chosen = propagate(sites, get_default_device())
        follow_users(sites, chosen)
        for site in sites:
            if site.device is None:
                site.place(chosen[site])
