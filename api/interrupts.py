"""Makes Ctrl-C safe while compiling.

Python raises KeyboardInterrupt wherever the main thread happens to be. In a function that MLIR's C++ called
it would end the process; in an import, or while a context is entered or left, it would leave broken state.
There the interrupt waits for the next call that is outside all of those.
"""

from __future__ import annotations

import inspect
import signal
import sys
import threading
from types import FrameType
from typing import Any

_FRAGILE_FUNCTIONS = {"__enter__", "__exit__", "__del__", "new_context"}
_FRAGILE_MODULES = (
    "importlib.",
    "_frozen_importlib",
    "llvmlite.",
    "torch_mlir.",
    # These two define the functions that MLIR calls back.
    "devir.dialect.definition.registration",
    "devir.lowering.placement.copies.pattern",
)


class SafeInterrupts:
    """A context that Ctrl-C ends with KeyboardInterrupt, even if code inside catches or replaces that."""

    def __enter__(self) -> None:
        self._caller = sys._getframe(1)
        self._interrupted = False
        is_main = threading.current_thread() is threading.main_thread()
        self._active = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._active:
            signal.signal(signal.SIGINT, self._handle)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._active:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if sys.getprofile() == self._watch:
            sys.setprofile(None)
        del self._caller
        if self._interrupted and kind is not KeyboardInterrupt:
            raise KeyboardInterrupt from None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True
        if sys.getprofile() is None:
            sys.setprofile(self._watch)
        elif sys.getprofile() != self._watch and self._is_safe(frame):  # The user's profiler has the hook.
            raise KeyboardInterrupt

    def _watch(self, frame: FrameType, event: str, _: Any) -> None:
        # A generator may be running only to be finalized, and then what it raises is ignored.
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR and self._is_safe(frame):
            raise KeyboardInterrupt  # which also removes this hook

    def _is_safe(self, frame: FrameType | None) -> bool:
        while frame is not None and frame is not self._caller:
            module = str(frame.f_globals.get("__name__"))
            if frame.f_code.co_name in _FRAGILE_FUNCTIONS or module.startswith(_FRAGILE_MODULES):
                return False
            frame = frame.f_back
        return True
