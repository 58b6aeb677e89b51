"""From a `gpu.module` to PTX."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import importlib.util
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding as binding

from devir.dialect.mlir import ir, llvm
from devir.lowering.backends.cuda import target
from devir.lowering.backends.cuda.function import ARCHITECTURE, SUBROUTINE
from devir.lowering.backends.cuda.instrument import emulated_kernels, is_kernel
from devir.lowering.codegen import llvm_ir
from devir.lowering.codegen.cache import cached_record
from devir.runtime.errors import install_hint
from devir.runtime.plan import CudaCode

TRIPLE = "nvptx64-nvidia-cuda"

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


def compile_kernels(kernels: ir.Operation, architectures: Sequence[int] = target.DEFAULT) -> CudaCode:
    """The emulator gets the code for the newest of `architectures`."""
    libdevice = find_libdevice()
    release = hashlib.sha256(libdevice.read_bytes()).hexdigest() if libdevice else ""
    build = functools.partial(_compile, kernels, architectures, libdevice)
    return cached_record(CudaCode, build, "cuda", release, repr(architectures), kernels)


def _compile(kernels: ir.Operation, architectures: Sequence[int], libdevice: Path | None) -> CudaCode:
    parent = ir.Module.create()  # MLIR crashes on converting a gpu.module that has none.
    lowered = kernels.clone(ir.InsertionPoint(parent.body)).operation
    module = llvm_ir.translate(lowered, _TO_NVVM)
    names = _kernels_by_architecture(lowered, architectures)
    emulated = emulated_kernels(lowered, max(architectures))
    if not any(function.name.startswith("__nv_") for function in module.functions):
        libdevice = None
    elif libdevice is None:
        return CudaCode((), _NO_LIBDEVICE, emulated)
    ptx = [_ptx(module.clone(), each, emulated.keys() - kept, libdevice) for each, kept in names.items()]
    return CudaCode(tuple(ptx), "", emulated)


def _kernels_by_architecture(module: ir.Operation, architectures: Sequence[int]) -> dict[int, set[str]]:
    """The oldest has all kernels. The others have only those that may come out differently."""
    names: dict[int, set[str]] = collections.defaultdict(set)
    for kernel in filter(is_kernel, module.regions[0].blocks[0]):
        varies = any(
            call.callee.value.startswith(SUBROUTINE) for call in ir.get_ops_of_type(kernel, llvm.CallOp)
        )
        for architecture in architectures if varies else [min(architectures)]:
            names[architecture].add(kernel.sym_name.value)
    return names


def _ptx(module: Any, architecture: int, dropped: Iterable[str], libdevice: Path | None) -> str:
    # LLVM's choice for sm_75 is a version of PTX that has no ldmatrix.
    machine = llvm_ir.target_machine(TRIPLE, f"sm_{architecture}", "+ptx65" if architecture == 75 else "")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for name in dropped:
        module.get_function(name).linkage = "internal"
    constant = f"define i32 @{ARCHITECTURE}() {{ ret i32 {architecture} }}"
    _link(module, binding.parse_assembly(constant, module._context))
    if libdevice:
        _link(module, binding.parse_bitcode(libdevice.read_bytes(), module._context))
    llvm_ir.optimize(module, machine)
    return machine.emit_assembly(module)


def _link(module: Any, library: Any) -> None:
    library.triple, library.data_layout = module.triple, module.data_layout
    for function in library.functions:
        if not function.is_declaration:
            # The linker then takes only what is called, and the optimizer drops that once it is inlined.
            function.linkage = "linkonce_odr"
    module.link_in(library)
