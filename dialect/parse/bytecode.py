"""Turns bytecode into text in a child process, because damaged bytecode can crash MLIR's reader."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
import warnings

from devir.dialect.diagnostics import CompileError, Diagnostic, Position
from devir.dialect.mlir import ir

# The first byte of the child's reply.
_TEXT, _ERROR = b"T", b"E"


def disassemble(bytecode: bytes, name: str, context: ir.Context) -> str:
    """The module in `bytecode` as text with all its locations."""
    readable, writable = os.pipe()
    with open(readable, "rb") as answers:
        with open(writable, "wb") as answer, warnings.catch_warnings():
            # Python warns of other threads' locks. The child takes none but those of its own context.
            warnings.simplefilter("ignore", DeprecationWarning)
            if not (child := os.fork()):
                try:
                    _confine(len(bytecode))
                    answer.write(_read(bytecode, context))
                    answer.flush()
                    os._exit(0)
                finally:
                    os._exit(1)
        try:
            reply = answers.read()
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            _, status = os.waitpid(child, 0)
    if reply[:1] == _TEXT and status == 0:
        return reply[1:].decode(errors="replace")
    cause = reply[1:].decode(errors="replace") if status == 0 else "MLIR's reader could not finish"
    message = f"cannot read this bytecode, which may be damaged or from a newer MLIR: {cause}"
    raise CompileError(Diagnostic(Position(name, 0, 0), message))


def _read(bytecode: bytes, context: ir.Context) -> bytes:
    try:
        module = ir.Module.parse(bytecode, context)
    except ir.MLIRError as error:
        return _ERROR + CompileError.from_mlir(error).diagnostics[0].message.encode()
    return _TEXT + module.operation.get_asm(binary=True, enable_debug_info=True, print_generic_op_form=True)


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
