"""From a `gpu.module` to PTX."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
from pathlib import Path
from typing import Any

import llvmlite.binding as binding

from devir.dialect.mlir import ir
from devir.lowering.codegen import llvm_ir
from devir.lowering.codegen.cache import cached_record
from devir.runtime.errors import install_hint
from devir.runtime.plan import CudaCode

TRIPLE = "nvptx64-nvidia-cuda"
# The oldest architecture that CUDA 13 supports. The driver compiles its PTX for any later one.
ARCHITECTURE = "sm_75"

_TO_NVVM = "convert-scf-to-cf,convert-gpu-to-nvvm,reconcile-unrealized-casts"
_NO_LIBDEVICE = (
    f"its kernels call libdevice, which is not installed; {install_hint('cuda')} and compile it again"
)


def find_libdevice() -> Path | None:
    """NVIDIA's math library, from the newest wheel that has it, or else from conda or a CUDA toolkit."""
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or ()
    for wheel in ("cu13", "cuda_nvcc"):
        for folder in folders:
            if (path := Path(folder, wheel, "nvvm/libdevice/libdevice.10.bc")).is_file():
                return path
    with contextlib.suppress(ImportError, RuntimeError):
        from cuda.pathfinder import find_bitcode_lib  # It comes with CuPy, and with PyTorch for CUDA.

        return Path(find_bitcode_lib("device"))
    return None


def compile_kernels(kernels: ir.Operation) -> CudaCode:
    libdevice = find_libdevice()
    release = hashlib.sha256(libdevice.read_bytes()).hexdigest() if libdevice else ""
    return cached_record(CudaCode, lambda: _compile(kernels), "cuda", release, kernels)


def _compile(kernels: ir.Operation) -> CudaCode:
    parent = ir.Module.create()  # MLIR crashes on converting a gpu.module that has none.
    module = llvm_ir.translate(kernels.clone(ir.InsertionPoint(parent.body)).operation, _TO_NVVM)
    machine = llvm_ir.target_machine(TRIPLE, ARCHITECTURE)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    emulated = (str(module).encode(),)
    if any(function.name.startswith("__nv_") for function in module.functions):
        libdevice = find_libdevice()
        if libdevice is None:
            return CudaCode((), _NO_LIBDEVICE, emulated)
        _link(module, libdevice)
    llvm_ir.optimize(module, machine)
    return CudaCode((machine.emit_assembly(module),), "", emulated)


def _link(module: Any, libdevice: Path) -> None:
    library = binding.parse_bitcode(libdevice.read_bytes(), module._context)
    library.triple, library.data_layout = module.triple, module.data_layout
    for function in library.functions:
        if not function.is_declaration:
            # The linker then takes only what is called, and the optimizer drops that once it is inlined.
            function.linkage = "linkonce_odr"
    module.link_in(library)
