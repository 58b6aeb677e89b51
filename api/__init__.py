"""An MLIR tensor compiler in which the device is part of the tensor's type."""

import importlib
from typing import TYPE_CHECKING, Any

from devir.runtime.cuda.machines import emulate_cuda
from devir.runtime.device import (
    default_device,
    get_default_device_ordinal,
    get_default_device_type,
    set_default_device_ordinal,
    set_default_device_type,
)
from devir.runtime.errors import Error
from devir.runtime.interop.shim import get_include
from devir.runtime.tensor import from_dlpack, tensor

if TYPE_CHECKING:
    from devir.compiler import compile
    from devir.dialect.builders.builder import Builder
    from devir.frontend.check.model.check import check
    from devir.frontend.check.session import checking
    from devir.runtime.loading import load

__all__ = [
    "Builder",
    "Error",
    "check",
    "checking",
    "compile",
    "default_device",
    "emulate_cuda",
    "from_dlpack",
    "get_default_device_ordinal",
    "get_default_device_type",
    "get_include",
    "load",
    "set_default_device_ordinal",
    "set_default_device_type",
    "tensor",
]

# These import LLVM, and all but `load` MLIR too, which a process that only runs programs never needs.
_LAZY = {
    "Builder": "devir.dialect.builders.builder",
    "check": "devir.frontend.check.model.check",
    "checking": "devir.frontend.check.session",
    "compile": "devir.compiler",
    "load": "devir.runtime.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'devir' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
