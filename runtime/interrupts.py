"""Makes Ctrl-C safe while compiling.

Python raises KeyboardInterrupt wherever the main thread happens to be. In a function that MLIR's C++ called
it would end the process; in an import, or while a context is entered or left, it would leave broken state.
So Ctrl-C only sets a flag, which the compiler polls between passes and between the ops that it traces.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

# Handlers run on the main thread, so no other thread ever sees the flag set.
_state = threading.local()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Ctrl-C ends the block at the next `poll`, or at its end. A second Ctrl-C does not wait."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            poll()  # The code inside may have caught or replaced the exception.
        finally:
            _state.interrupted = False


def poll() -> None:
    if getattr(_state, "interrupted", False):
        raise KeyboardInterrupt from None


def _handle(*_: object) -> None:
    poll()
    _state.interrupted = True
