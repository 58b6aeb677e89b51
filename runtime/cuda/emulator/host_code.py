"""Compiles an instrumented kernel for the host, and links it with the code in native/."""

from __future__ import annotations

import ctypes
import functools
import re
import string
from importlib import resources
from typing import Any

from devir.runtime.cpu.linker import Library, link
from devir.runtime.cpu.llvm import binding as llvm
from devir.runtime.cuda.emulator.state import LOG_ROWS, MAX_COPIES, Failure, State
from devir.runtime.errors import ExecutionError

STATE = State()

_PARTS = ("copies", "memory", "threads", "warp", "arithmetic")


def load_kernel(name: str, source: str, level: int) -> Library:
    """It has the functions `name`, `run_thread` and `resume`."""
    native = native_source(llvm.get_process_triple())
    for needed in re.findall(r"^declare .*?@gpu\.([\w.]+)\(", source, re.MULTILINE):
        if f"@gpu.{needed}(" not in native:
            raise ExecutionError(f"an emulated GPU cannot run kernel {name}, since it has no {needed}")
    return link([_native_code(), _object_code(source, level)], [name, "run_thread", "resume"])


@functools.cache
def native_source(triple: str) -> str:
    folder = resources.files(__package__) / "native"
    parts = [*_PARTS, f"switch_{triple.partition('-')[0]}"]
    start = ctypes.addressof(STATE)
    names = {
        name: f"inttoptr (i64 {start + getattr(State, name).offset} to ptr)" for name, *_ in State._fields_
    }
    return string.Template("\n".join((folder / f"{part}.ll").read_text() for part in parts)).substitute(
        names,
        **{failure.name: failure.value for failure in Failure},
        LOG_ROWS=LOG_ROWS,
        MAX_COPIES=MAX_COPIES,
    )


@functools.cache
def _native_code() -> bytes:
    return _object_code(native_source(llvm.get_process_triple()), level=2)


@functools.cache
def _machine(level: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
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
