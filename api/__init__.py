"""An MLIR tensor compiler in which the device is part of the tensor's type."""

import importlib
from typing import TYPE_CHECKING, Any

from devir.runtime.cuda.machines import emulate_cuda
from devir.runtime.device import (
    Device,
    DeviceType,
    default_device,
    get_default_device_ordinal,
    get_default_device_type,
    set_default_device_ordinal,
    set_default_device_type,
)
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, DeviceError, Error, ExecutionError, explaining_small_install
from devir.runtime.interop.shim import get_include
from devir.runtime.tensor import Tensor, from_dlpack, tensor

if TYPE_CHECKING:
    from devir import ext
    from devir.compiler import compile, to_ir
    from devir.dialect.builders.array import Array
    from devir.dialect.builders.builder import Builder
    from devir.dialect.diagnostics import CompileError
    from devir.dialect.module import Module
    from devir.frontend.check.model.check import check
    from devir.frontend.check.session import checking
    from devir.generator import compile_generator
    from devir.runtime.generation.generator import Generator
    from devir.runtime.loading import load
    from devir.runtime.program import Program
    from devir.runtime.report.explanation import Explanation
    from devir.runtime.report.profile import Profile

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Array",
    "Builder",
    "CompileError",
    "DType",
    "Device",
    "DeviceError",
    "DeviceType",
    "Error",
    "ExecutionError",
    "Explanation",
    "Generator",
    "Module",
    "Profile",
    "Program",
    "Tensor",
    "check",
    "checking",
    "compile",
    "compile_generator",
    "default_device",
    "emulate_cuda",
    "ext",
    "from_dlpack",
    "get_default_device_ordinal",
    "get_default_device_type",
    "get_include",
    "load",
    "set_default_device_ordinal",
    "set_default_device_type",
    "tensor",
    "to_ir",
]

# Most of these import MLIR, which a process that only runs programs never needs.
_LAZY = {
    "Array": "devir.dialect.builders.array",
    "Builder": "devir.dialect.builders.builder",
    "check": "devir.frontend.check.model.check",
    "checking": "devir.frontend.check.session",
    "CompileError": "devir.dialect.diagnostics",
    "Explanation": "devir.runtime.report.explanation",
    "Generator": "devir.runtime.generation.generator",
    "Module": "devir.dialect.module",
    "Profile": "devir.runtime.report.profile",
    "Program": "devir.runtime.program",
    "compile": "devir.compiler",
    "compile_generator": "devir.generator",
    "load": "devir.runtime.loading",
    "to_ir": "devir.compiler",
}


def __getattr__(name: str) -> Any:
    if name == "ext":
        return importlib.import_module("devir.ext")
    if name not in _LAZY:
        raise AttributeError(f"module 'devir' has no attribute '{name}'")
    with explaining_small_install():
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
