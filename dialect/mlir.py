"""The MLIR Python bindings. No other module imports them, so changing the wheel changes this file alone."""

import ctypes
import sys
import types
from pathlib import Path

from torch_mlir import _mlir_libs, ir, rewrite
from torch_mlir.dialects import arith, ext, func, gpu, llvm, scf, vector
from torch_mlir.passmanager import PassManager

__all__ = [
    "PassManager",
    "arith",
    "declare_dialect_module",
    "ext",
    "func",
    "gpu",
    "ir",
    "llvm",
    "llvm_text",
    "rewrite",
    "scf",
    "vector",
]


def declare_dialect_module(name: str) -> None:
    """The bindings look for a dialect's module on meeting each of its ops, until they have found one."""
    sys.modules.setdefault(f"torch_mlir.dialects.{name}", types.ModuleType(name))


def llvm_text(module: ir.Operation) -> str:
    """As `llvm.translate_module_to_llvmir`, which leaks the whole text on each call."""
    api = ctypes.PyDLL(str(Path(_mlir_libs.__file__).with_name("libTorchMLIRAggregateCAPI.so")))
    pointer_of, translate = ctypes.pythonapi["PyCapsule_GetPointer"], api.mlirTranslateModuleToLLVMIRToString
    pointer_of.restype = translate.restype = ctypes.POINTER(ctypes.c_char)
    text = translate(pointer_of(ctypes.py_object(module._CAPIPtr), b"torch_mlir.ir.Operation._CAPIPtr"))
    if not text:
        raise RuntimeError("MLIR could not translate the kernels to LLVM IR")
    try:
        return ctypes.string_at(text).decode()
    finally:
        api.LLVMDisposeMessage(text)
