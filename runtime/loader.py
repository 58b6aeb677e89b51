"""Links object code into this process."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from devir.runtime.errors import DeviceError, Error
from devir.runtime.plan import CpuCode


def check_target(code: CpuCode) -> None:
    """Raise unless this CPU can run `code`."""
    host_triple = llvm.get_process_triple()
    wanted, host = llvm.get_triple_parts(code.triple), llvm.get_triple_parts(host_triple)
    if (wanted.Arch, wanted.OS) != (host.Arch, host.OS):
        raise DeviceError(
            f"this program's code is for {code.triple}, but this machine is {host_triple}; compile it here"
        )
    available = llvm.get_host_cpu_features()
    missing = [feature for feature in code.features if not available.get(feature)]
    if missing:
        raise DeviceError(
            f"this program's code needs {', '.join(missing)}, which this CPU lacks; compile it here"
        )


def link(objects: Iterable[bytes], symbols: Iterable[str]) -> Any:
    """A library in which `library[symbol]` is an address. Its code is unloaded when it is dropped."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for image in objects:
        builder.add_object_img(image)
    for symbol in symbols:
        builder.export_symbol(symbol)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        # A JIT keeps 9 KB of every library that it ever had. So each has its own, which it keeps alive.
        with llvm.create_lljit_compiler(suppress_errors=True) as jit:
            return builder.link(jit, "devir")
    except RuntimeError as error:
        raise Error(f"cannot load this program's code: {error}; compile it again") from None


# A child must not inherit llvmlite's lock from a thread that it does not have.
_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
