"""Turns bytecode into text in a child process, because damaged bytecode can crash MLIR's reader.

The child is forked, since a fresh interpreter would take a hundred times as long as the reading.
"""

from __future__ import annotations

import faulthandler
import os
import resource
import warnings

from devir.dialect.diagnostics import CompileError, Diagnostic, Position
from devir.dialect.mlir import ir


def disassemble(bytecode: bytes, name: str, context: ir.Context) -> str:
    """The module in `bytecode` as text with all its locations."""
    # Python warns of other threads' locks. The child takes none but those of its own context.
    with open(os.memfd_create("reply"), "w+b") as reply, warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            try:
                _confine(len(bytecode))
                module = ir.Module.parse(bytecode, context).operation
                reply.write(module.get_asm(binary=True, enable_debug_info=True, print_generic_op_form=True))
                reply.flush()
                os._exit(0)
            except ir.MLIRError as error:
                os.write(reply.fileno(), CompileError.from_mlir(error).diagnostics[0].message.encode())
            finally:
                os._exit(1)
        _, status = os.waitpid(child, 0)
        reply.seek(0)
        text = reply.read().decode(errors="replace")
    if status:
        cause = text or "MLIR's reader could not finish"
        message = f"cannot read this bytecode, which may be damaged or from a newer MLIR: {cause}"
        raise CompileError(Diagnostic(Position(name, 0, 0), message))
    return text


def _confine(size: int) -> None:
    """A damaged count may ask for any amount of memory or time. The caps are far above real needs."""
    with open("/proc/self/statm") as status:
        used = int(status.read().split()[0]) * resource.getpagesize()
    caps = {
        resource.RLIMIT_AS: used + 2**29 + 500 * size,
        resource.RLIMIT_CPU: 5 + size // 20_000,
        resource.RLIMIT_CORE: 0,
    }
    for kind, cap in caps.items():
        current, _ = resource.getrlimit(kind)
        resource.setrlimit(kind, (cap if current == resource.RLIM_INFINITY else min(cap, current),) * 2)
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
