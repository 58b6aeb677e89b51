from __future__ import annotations

from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.placement.defaults import close_boundaries, resolve_ordinals
from devir.runtime.device import Device, DeviceType, get_default_device_ordinal, get_default_device_type


class ResolveDefaultDevice(Pass, name="resolve-default-device"):
    """Gives a bare `cuda` the default ordinal, and open function arguments and results the default device.

    `ordinal` replaces the default ordinal. A stated index stays. An open op stays open: if its result is
    returned, a copy brings that to the default device. With `ordinal=1`:

        func.func @main(%x: tensor<4xf32, #devir.device<"cuda">>, %y: tensor<4xf32>)

    becomes

        func.func @main(%x: tensor<4xf32, #devir.device<"cuda:1">>, %y: tensor<4xf32, #devir.device<"cpu">>)
    """

    stable = True
    ordinal: int | None = None

    def __post_init__(self) -> None:
        Device(DeviceType.CUDA, self.ordinal)  # checks its range

    def run(self, module: Module) -> None:
        ordinal = get_default_device_ordinal() if self.ordinal is None else self.ordinal
        resolve_ordinals(module, ordinal)
        close_boundaries(module, Device(get_default_device_type()).resolved(ordinal))
