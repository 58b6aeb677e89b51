"""Writes a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO

from devir.runtime.errors import ArgumentError


def path_text(path: Any) -> str:
    """A path that a user gave, as a string."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"expected a path, got a value of type {type(path).__name__}")
    if "\0" in os.fsdecode(path) or not os.fsdecode(path):
        raise ArgumentError(f"{path!r} is not a valid path")
    return os.fsdecode(path)


@contextlib.contextmanager
def replacing(path: str, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that replaces `path` only if the block ends well, and if `durable` only once it is on disk."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe cannot be replaced
            with open(path, "wb") as file:
                yield file
            return
        target = os.path.realpath(path)
        scratch = os.path.join(os.path.dirname(target), f".devir-{os.urandom(8).hex()}")
        try:
            with open(scratch, "xb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):
                os.chmod(scratch, stat.S_IMODE(os.stat(target).st_mode))
            os.replace(scratch, target)
        finally:
            if os.path.exists(scratch):
                os.unlink(scratch)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot write '{path}': {error.strerror or error}") from None
