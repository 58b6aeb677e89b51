"""What the two commands share: how they report errors and end, and how they write files."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO, NoReturn

from devir.runtime.errors import ArgumentError, Error
from devir.runtime.files import replacing


class Parser(argparse.ArgumentParser):
    """Reports a bad command line like any other error: one line, and status 1."""

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}; see '{self.prog} --help'")


def exit_status(program: str, command: Callable[[], int | None]) -> int:
    """Run `command`, turning what may go wrong outside devir's code into a message."""
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115 (The shell has closed it.)
    try:
        try:
            return command() or 0
        finally:
            flush_stdout()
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


def flush_stdout() -> None:
    with contextlib.suppress(AttributeError, ValueError):  # A checked script may replace or close it.
        sys.stdout.flush()


def _discard_stdout() -> None:
    """Python flushes once more as it exits, and would complain of what cannot be written."""
    try:
        flush_stdout()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A file that replaces `path` only if the block ends well. `-` is standard output."""
    if path == "-":
        yield sys.stdout.buffer
        return
    with replacing(path) as stream:
        yield stream
