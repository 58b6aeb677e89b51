"""Links object code into this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from devir.runtime.errors import DeviceError, Error
from devir.runtime.plan import CpuCode

_library_numbers = itertools.count()


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    jit = llvm.create_lljit_compiler(suppress_errors=True)
    # Libraries need their JIT in order to unload, whenever that happens, so it is never disposed of.
    jit._owned = True
    return jit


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
    try:
        return builder.link(_jit(), f"devir{next(_library_numbers)}")
    except RuntimeError as error:
        raise Error(f"cannot load this program's code: {error}; compile it again") from None
