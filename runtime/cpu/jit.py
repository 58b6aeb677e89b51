"""LLVM's own linker, and its view of this CPU. Importing it takes some 40 MB."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from devir.runtime.errors import Error

# A child must not inherit llvmlite's lock from a thread that it does not have.
os.register_at_fork(after_in_child=llvm.ffi.lib._lock._lock._at_fork_reinit)


def host_features() -> set[str]:
    return {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}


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
