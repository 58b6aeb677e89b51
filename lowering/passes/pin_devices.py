from __future__ import annotations

from devir.dialect.diagnostics import CompileError, module_path_of
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.lowering.base import Pass
from devir.lowering.placement import flow
from devir.lowering.placement.defaults import close_boundaries
from devir.lowering.placement.intent import Intent
from devir.lowering.placement.request import Request, device_option
from devir.runtime.device import get_default_device
from devir.runtime.errors import ArgumentError


class PinDevices(Pass, name="pin-devices"):
    """Applies the `device` and `device_map` of `devir.compile` to open ops.

    Each entry of `modules` is `path=device`, and the longest path that covers an op's submodule wins.
    `device` takes the rest. An op that reads only what the program itself put on one device stays there.
    With `check`, an op that mixes such a tensor with those of another device is an error.
    """

    device: str = ""
    modules: tuple[str, ...] = ()
    check: bool = False

    def run(self, module: Module) -> None:
        request = self._request()
        if request.device_map:
            request.check_paths({path for function in module.functions() for path in _paths(function)})
        close_boundaries(module, get_default_device())
        intents = [Intent(flow.sites_of(function), request) for function in module.functions()]
        if self.check and (errors := [error for intent in intents for error in intent.mismatches]):
            raise CompileError(*errors)
        for intent in intents:
            for site, device in intent.pins.items():
                site.place(device)

    def _request(self) -> Request:
        device_map = {}
        for entry in self.modules:
            path, separator, device = entry.rpartition("=")
            if not separator:
                raise ArgumentError(f"modules: {entry!r} has no device; write it as path=device")
            device_map[path] = device_option(device, "modules").resolved()
        return Request(device_option(self.device, "device").resolved() if self.device else None, device_map)


def _paths(function: func.FuncOp) -> list[str]:
    listed = function.attributes.get("devir.modules")
    if isinstance(listed, ir.ArrayAttr):
        return [path.value for path in listed if isinstance(path, ir.StringAttr)]
    return [module_path_of(operation.location) for operation in flow.operations(function.operation)]
