"""The placement phase of `devir.compile`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from devir.lowering.framework.passes import Pass
from devir.lowering.passes.place.assign_devices import AssignDevices
from devir.lowering.passes.place.elide_device_copies import ElideDeviceCopies
from devir.lowering.passes.place.insert_device_copies import InsertDeviceCopies
from devir.lowering.passes.place.pin_devices import PinDevices
from devir.lowering.passes.place.place_layers import PlaceLayers
from devir.lowering.passes.place.resolve_default_device import ResolveDefaultDevice
from devir.lowering.passes.place.verify_devices import VerifyDevices
from devir.lowering.placement.request import AUTO, as_option, device_option
from devir.runtime.device import Device
from devir.runtime.errors import ArgumentError


def placement_passes(
    device: Any = None,
    device_map: Mapping[str, Any] | None = None,
    copies: str = "insert",
    *,
    devices: Iterable[Any] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    rooms: Mapping[Device, int] | None = None,
) -> list[Pass]:
    """The passes after which every tensor has a device, and every operand is on its op's device.

    `device="auto"` chooses among `devices`, with the cost figures in the file `calibration`. `rooms`
    has the bytes of weights and state that each GPU may keep.
    """
    if not isinstance(copies, str) or copies not in ("insert", "error"):
        raise ArgumentError(f"copies={copies!r} is not valid; use 'insert' or 'error'")
    auto = isinstance(device, str) and device == AUTO
    pinned = None if auto or device is None else device_option(device, "device")
    entries = _entries(device_map)
    if isinstance(devices, str):
        devices = [devices]
    candidates = tuple(device_option(spec, "devices") for spec in devices or ())
    figures = os.fspath(calibration or "")

    passes: list[Pass] = [ResolveDefaultDevice()]
    if device is not None or device_map is not None:
        passes.append(PinDevices(pinned, entries, check=copies == "error"))
    elif copies == "error":
        passes.append(VerifyDevices())
    return [
        *passes,
        ElideDeviceCopies(),  # so that a round trip does not draw ops to a device that nothing needs
        *([PlaceLayers(as_option(rooms), figures)] if rooms else []),
        AssignDevices("time", candidates, figures) if auto else AssignDevices(),
        InsertDeviceCopies(),
        ElideDeviceCopies(),
        VerifyDevices(placed=True),
    ]


def _entries(device_map: Mapping[str, Any] | None) -> dict[str, Device]:
    if device_map is None:
        return {}
    if not isinstance(device_map, Mapping) or not all(isinstance(path, str) for path in device_map):
        raise ArgumentError(
            f"device_map={device_map!r} is not valid; give a dict from submodule paths to devices, such as "
            "{'encoder.layer.0': 'cuda:1'}, or use device='auto' to have them chosen"
        )
    return {path: device_option(spec, f"device_map[{path!r}]") for path, spec in device_map.items()}
