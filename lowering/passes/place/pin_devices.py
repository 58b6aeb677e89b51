from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from devir.dialect.diagnostics import CompileError, make_location, position_of
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.traversal import nested_operations
from devir.lowering.framework.passes import Pass
from devir.lowering.placement import flow
from devir.lowering.placement.defaults import close_boundaries, sync_open_boundaries
from devir.lowering.placement.intent import Intent
from devir.lowering.placement.request import Request, check_paths, paths_of, weight_name
from devir.runtime.device import Device, get_default_device


class PinDevices(Pass, name="pin-devices"):
    """Applies the `device` and `device_map` of `devir.compile` to open ops.

    Each entry of `device-map` is `path=device`, and the longest path that covers an op's submodule wins.
    A path may also name a weight.
    `device` takes the rest. An op that reads only what the program itself put on one device stays there.
    With `check`, an op that mixes such a tensor with those of another device is an error.
    """

    device: Device | None = None
    device_map: Mapping[str, Device] = field(default_factory=dict)
    check: bool = False

    def run(self, module: Module) -> None:
        request = Request(
            self.device and self.device.resolved(),
            {path: device.resolved() for path, device in self.device_map.items()},
        )
        if request.device_map:
            known = {path for function in module.functions() for path in paths_of(function)}
            check_paths("device_map", request.device_map, known, "device=")
            for function in module.functions():
                _single_out_weights(function, request)
        close_boundaries(module, get_default_device())
        intents = [Intent(flow.sites_of(function), request) for function in module.functions()]
        if self.check and (errors := [error for intent in intents for error in intent.mismatches]):
            raise CompileError(*errors)
        for intent in intents:
            for site, device in intent.pins.items():
                site.place(device)
        sync_open_boundaries(module)


def _single_out_weights(function: func.FuncOp, request: Request) -> None:
    """A weight that the map names has its own path from here on, rather than its submodule's."""
    for operation in nested_operations(function.operation):
        if (name := weight_name(operation)) and name in request.device_map:
            operation.location = make_location(position_of(operation.location), name)
