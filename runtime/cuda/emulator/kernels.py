"""Runs GPU kernels on the host, with every access, barrier and shuffle checked."""

from __future__ import annotations

import ctypes
import enum
import functools
import threading
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from devir.runtime.cpu.linker import link
from devir.runtime.cpu.llvm import binding as llvm
from devir.runtime.cuda.driver.interface import Geometry
from devir.runtime.cuda.emulator.instrument import BIAS, TAG_SHIFT, HostKernel, instrument, tagged
from devir.runtime.errors import ExecutionError
from devir.runtime.plan import CudaCode

_RUN_GRID = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_SHARED_ALIGNMENT = 16
# Optimizing a kernel takes longer than a launch within these limits does without.
_FEW_BLOCKS, _FEW_BYTES = 128, 1 << 20
_compiling = threading.Lock()


class _Launch(ctypes.Structure):
    """%Launch of threads.ll."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("error", "detail", "other_detail", "thread", "block")),
        *((name, ctypes.c_int64) for name in ("threads", "blocks", "parameters", "region_count", "regions")),
        *((name, ctypes.c_int64) for name in ("histories", "epoch", "site", "frames")),
        ("scratch", ctypes.c_char * 384),
        ("first_input", ctypes.c_int64),
    )


class _Failure(enum.IntEnum):
    OUT_OF_BOUNDS = 1
    MISALIGNED = 2
    READ_ONLY = 3
    RACE = 4
    DIVERGENCE = 5


class Kernels:
    """The kernels of one program. Each is compiled for the host at its first launch."""

    def __init__(self, code: CudaCode) -> None:
        self._code = code
        self._libraries: dict[tuple[str, int], Any] = {}

    @functools.cached_property
    def _kernels(self) -> dict[str, HostKernel]:
        return {
            name: kernel
            for module in self._code.emulated
            for name, kernel in instrument(module.decode()).items()
        }

    def _library(self, kernel: str, level: int) -> Any:
        with _compiling:
            if kernel not in self._kernels:
                raise ExecutionError(f"the program has no GPU kernel named {kernel!r}; compile it again")
            if (kernel, level) not in self._libraries:
                objects = _thread_runner(), _object_code(self._kernels[kernel].source, level)
                self._libraries[kernel, level] = link(objects, [kernel, "devir_run_grid"])
            return self._libraries[kernel, level]

    def launch(
        self,
        kernel: str,
        geometry: Geometry,
        parameters: Sequence[int],
        buffers: Sequence[tuple[int, int]],
        written: int = 1,
    ) -> None:
        """Run every thread to its end. `parameters` are 64-bit words, and the fault word's address is first.

        `buffers` are the address and size in bytes of the leading parameters: the fault word, the `written`
        results, then the inputs. Raises ExecutionError for an access outside them, or anything else that a
        GPU forbids.
        """
        is_small = geometry.blocks <= _FEW_BLOCKS and sum(size for _, size in buffers) <= _FEW_BYTES
        library, shared_bytes = (
            self._library(kernel, 0 if is_small else 1),
            self._kernels[kernel].shared_bytes,
        )
        shared = np.empty(shared_bytes + _SHARED_ALIGNMENT, np.uint8)
        regions = [(-(-shared.ctypes.data // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT, shared_bytes), *buffers]
        words = [tagged(region) for region in range(1, len(regions))] + list(parameters[len(buffers) :])
        arrays = {
            "parameters": np.array([word % 2**64 for word in words], np.uint64),
            "regions": np.array(regions, np.int64),
            "histories": np.zeros((shared_bytes, 2), np.int64),
        }
        addresses = {name: array.ctypes.data for name, array in arrays.items()}
        launch = _Launch(
            blocks=geometry.blocks,
            threads=geometry.threads,
            region_count=len(regions),
            first_input=2 + written,
            **addresses,
        )
        _RUN_GRID(library["devir_run_grid"])(ctypes.addressof(launch), library[kernel])
        if launch.error:
            where = f"kernel {kernel}, block {launch.block}, thread {launch.thread}"
            raise ExecutionError(f"on an emulated GPU, {where}: {_describe(launch, regions)}")


def _describe(launch: _Launch, regions: Sequence[tuple[int, int]]) -> str:
    if launch.error == _Failure.RACE:
        return f"it races with another thread for byte {launch.detail} of shared memory; a barrier is missing"
    if launch.error == _Failure.DIVERGENCE:
        here, there = (
            "a barrier" if site > 0 else "a shuffle" if site < 0 else "the end"
            for site in (launch.detail, launch.other_detail)
        )
        return (
            f"it reached {here}, while others wait at {'another' if here == there else there}; they diverged"
        )
    access = f"a {'write' if launch.other_detail < 0 else 'read'} of {abs(launch.other_detail)} bytes"
    tag, offset = divmod(launch.detail % 2**64, 1 << TAG_SHIFT)
    if not 1 <= tag <= len(regions):
        return f"{access} at {launch.detail % 2**64:#x} is out of bounds of all its buffers"
    (base, size), offset = regions[tag - 1], offset - BIAS
    names = ["shared memory", "the fault word", *["its result"] * (launch.first_input - 2)]
    name = names[tag - 1] if tag <= len(names) else f"its input {tag - 1 - len(names)}"
    problem = {
        _Failure.OUT_OF_BOUNDS: "is out of bounds",
        _Failure.MISALIGNED: "is misaligned",
        _Failure.READ_ONLY: "is to a buffer that it may only read",
    }[_Failure(launch.error)]
    return f"{access} at {base + offset:#x} {problem}: that is offset {offset} of {name}, of {size} bytes"


@functools.cache
def _machine(level: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
        opt=level,
        reloc="pic",
        codemodel="small",
    )


def _object_code(source: str, level: int) -> bytes:
    machine, module = _machine(level), llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=level))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


@functools.cache
def _thread_runner() -> bytes:
    return _object_code(resources.files(__package__).joinpath("threads.ll").read_text(), level=2)
