"""Runs hand-written GPU kernels on the emulator, and tells what NVIDIA's assembler makes of any."""

import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nvidia
import pytest

from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.lowering.backends.cuda import target
from devir.lowering.backends.cuda.function import THREADS, kernel_function
from devir.lowering.backends.cuda.ptx import compile_kernels
from devir.lowering.codegen.function import Buffer
from devir.lowering.framework.manager import run_passes
from devir.lowering.pipeline import pipeline
from devir.lowering.placement_phase import placement_passes
from devir.runtime.cuda.driver.interface import Geometry
from devir.runtime.cuda.driver.modules import architecture_of
from devir.runtime.cuda.emulator import traffic
from devir.runtime.cuda.emulator.kernels import Kernels
from devir.runtime.device import CPU
from devir.runtime.dtypes import DType
from devir.runtime.memory.allocator import CpuAllocator
from devir.runtime.memory.storage import Storage


@contextlib.contextmanager
def kernel_module():
    module = Module.empty()
    with module.editing(), ir.InsertionPoint(module.mlir.body):
        kernels = ir.Operation.create(
            "gpu.module", attributes={"sym_name": ir.StringAttr.get("m")}, regions=1
        )
        kernels.regions[0].blocks.append()
        yield kernels.operation


class Planted:
    """The kernel that `body(code, result, *inputs)` writes, for buffers with the dtypes of `arrays`."""

    def __init__(self, body, *arrays, threads=THREADS, architectures=target.DEFAULT):
        buffers = [Buffer(DType.of(each.dtype), exclusive=False) for each in arrays]
        with kernel_module() as kernels:
            with kernel_function(kernels, "planted", [Buffer(DType.int64), *buffers], threads) as code:
                body(code, *code.arguments[1:])
            self.code = compile_kernels(kernels, architectures)
        self._arrays, self._threads, self._shared_bytes = arrays, threads, code.shared_bytes
        self._runner = Kernels(self.code)

    def run(self, blocks=1):
        """The result, which starts as the first array."""
        storages = [Storage.allocate(each.nbytes, CPU, CpuAllocator()) for each in self._arrays]
        for storage, array in zip(storages, self._arrays, strict=True):
            storage.bytes()[:] = array.ravel().view("uint8")
        buffers = [(0, 0), *((each.address, each.nbytes) for each in storages)]
        geometry = Geometry(blocks, self._threads, self._shared_bytes)
        self._runner.launch("planted", geometry, [0] * len(buffers), buffers)
        return storages[0].bytes().copy().view(self._arrays[0].dtype).reshape(self._arrays[0].shape)

    def traffic(self, blocks=1):
        with traffic.counting() as launches:
            self.run(blocks)
        return launches[0]


def lowered(module):
    module = module.clone()
    run_passes(module, pipeline(module, placement_passes()))
    return module


def cuda_code(program):
    return program._executor.executable.code["cuda"]


def bank_conflicts(program, *arguments):
    """By kernel. Call it under `devir.emulate_cuda`."""
    found = {}
    for launch in program.profile(*arguments).kernels:
        if launch.bank_conflicts is not None:
            found[launch.kernel] = found.get(launch.kernel, 0) + launch.bank_conflicts
    return found


def nvidia_file(pattern):
    found = [path for folder in nvidia.__path__ for path in Path(folder).glob(pattern)]
    return found[0] if found else pytest.skip(f"{pattern} is not installed")


def nvidia_tool(name):
    return nvidia_file(f"*/bin/{name}")


@dataclass(frozen=True)
class Assembled:
    name: str
    registers: int
    local_bytes: int
    spills: int  # bytes
    cubin: bytes

    @property
    def sass(self):
        """The instructions and labels."""
        text = _disassembled(self.cubin).partition(f"\n.text.{self.name}:")[2].partition("//-----")[0]
        found = re.findall(r"^(\.L\w+):|/\*[0-9a-f]+\*/\s+(.*?)\s*;", text, re.MULTILINE)
        return [label or instruction for label, instruction in found]

    @property
    def product_loops(self):
        """The opcodes of each loop that has tensor-core instructions."""
        sass, loops = self.sass, []
        for end, instruction in enumerate(sass):
            jump = re.search(r"\bBRA\b.*`\((\.L\w+)\)", instruction)
            if jump and jump[1] in sass[:end]:
                body = sass[sass.index(jump[1]) : end + 1]
                loops.append([re.sub(r"^@\S+ ", "", each).split()[0] for each in body if each[0] != "."])
        return [loop for loop in loops if any("MMA" in opcode for opcode in loop)]

    @property
    def main_loop(self):
        """The shortest of those that have the most."""
        return max(self.product_loops, key=lambda loop: (sum("MMA" in opcode for opcode in loop), -len(loop)))


def assembled(program, architecture):
    """Each kernel of a program or a `Planted`, in the form that a GPU such as "sm_80" would get."""
    code = program.code if isinstance(program, Planted) else cuda_code(program)
    kernels = {}
    for ptx in sorted(code.ptx, key=architecture_of):
        if architecture_of(ptx) <= int(architecture.removeprefix("sm_")):
            kernels |= dict.fromkeys(re.findall(r"\.entry (\w+)\(", ptx), ptx)
    assert kernels
    return {name: _assembled(ptx, architecture)[name] for name, ptx in kernels.items()}


@functools.lru_cache(4)
def _assembled(ptx, architecture):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        command = [nvidia_tool("ptxas"), "--verbose", f"--gpu-name={architecture}", "k.ptx", "-o", "k.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        cubin = Path(folder, "k.cubin").read_bytes()
    usage = r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) reg"
    return {
        name: Assembled(name, int(registers), int(local), int(spills), cubin)
        for name, local, spills, registers in re.findall(usage, done.stderr, re.DOTALL)
    }


@functools.lru_cache(4)
def _disassembled(cubin):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([nvidia_tool("nvdisasm"), "--print-code", file.name], text=True)
