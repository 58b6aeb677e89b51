"""What the two commands share: how they report errors and end, and how they write files."""

from __future__ import annotations

import argparse
import contextlib
import os
import secrets
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO, NoReturn

from devir.runtime.errors import ArgumentError, Error


class Parser(argparse.ArgumentParser):
    """Reports a bad command line like any other error: one line, and status 1."""

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}; see '{self.prog} --help'")


def exit_status(program: str, command: Callable[[], int | None]) -> int:
    """Run `command`, turning what may go wrong outside devir's code into a message."""
    try:
        try:
            return command() or 0
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        _discard_stdout()
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Error as error:
        # A diagnostic brings its own `file:line:column: error:`.
        message = str(error) if hasattr(error, "diagnostics") else f"{program}: error: {error}"
    except MemoryError:
        message = f"{program}: error: out of memory"
    except OSError as error:
        _discard_stdout()
        message = f"{program}: error: {error}"
    print(message, file=sys.stderr)
    return 1


def _discard_stdout() -> None:
    """Python flushes once more as it exits, and would complain of what cannot be written."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A file that replaces `path` only if the block ends well. `-` is standard output."""
    if path == "-":
        yield sys.stdout.buffer
        return
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe cannot be replaced
            with open(path, "wb") as stream:
                yield stream
            return
        target = os.path.realpath(path)
        scratch = os.path.join(os.path.dirname(target), f".devir-{secrets.token_hex(8)}")
        try:
            with open(scratch, "xb") as stream:
                yield stream
            if os.path.exists(target):
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
        finally:
            if os.path.exists(scratch):
                os.unlink(scratch)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot write '{path}': {error.strerror or error}") from None
