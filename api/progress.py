"""Shows on a terminal what a long compile is doing."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Iterator
from typing import TextIO

QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.2
_ERASE_LINE = "\r\x1b[K"

_stages: contextvars.ContextVar[list[str]] = contextvars.ContextVar("devir_progress")


def announce(stage: str) -> None:
    _stages.get([]).append(stage)


@contextlib.contextmanager
def showing(stream: TextIO | None) -> Iterator[None]:
    """If `stream` is a terminal and the block is slow, one line there has the stage until the block ends."""
    if stream is None or not stream.isatty() or os.environ.get("TERM") == "dumb":
        yield
        return
    stages, done, start = ["starting"], threading.Event(), time.monotonic()

    def draw() -> None:
        if done.wait(QUIET_SECONDS):
            return
        with contextlib.suppress(OSError):  # The terminal may go away.
            while not done.is_set():
                line = f"compiling, {time.monotonic() - start:.0f} s: {stages[-1]}"
                width = os.get_terminal_size(stream.fileno()).columns or 80
                print(_ERASE_LINE + line[: width - 1], end="", file=stream, flush=True)
                done.wait(_REFRESH_SECONDS)
            print(_ERASE_LINE, end="", file=stream, flush=True)

    token, thread = _stages.set(stages), threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _stages.reset(token)
