"""An MLIR tensor compiler in which the device is part of the tensor's type."""

from devir.runtime.device import (
    default_device,
    get_default_device_ordinal,
    get_default_device_type,
    set_default_device_ordinal,
    set_default_device_type,
)
from devir.runtime.errors import Error

__all__ = [
    "Error",
    "default_device",
    "get_default_device_ordinal",
    "get_default_device_type",
    "set_default_device_ordinal",
    "set_default_device_type",
]
