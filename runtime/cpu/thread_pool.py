"""The native thread pools, which all programs share."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable

from devir.runtime.cpu.loader import link
from devir.runtime.errors import DeviceError

# Takes a frame and a command list, both as c_void_p, and is `devir_run` on one pool.
Run = Callable[[ctypes.c_void_p, ctypes.c_void_p], int]

_lock = threading.Lock()
_entry_points: dict[bytes, tuple[int, int]] = {}
_pools: dict[tuple[bytes, int], Run] = {}


def pool(code: bytes, threads: int) -> Run:
    """The pool of `threads` threads that runs `code`. It is no use in a forked child: ask again there."""
    with _lock:
        if (code, threads) not in _pools:
            _pools[code, threads] = _start(code, threads)
        return _pools[code, threads]


def _start(code: bytes, threads: int) -> Run:
    if code not in _entry_points:
        library = link([code], ["devir_pool_create", "devir_run"])
        # Its threads never end, so it must not be unloaded even while Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        _entry_points[code] = library["devir_pool_create"], library["devir_run"]
    create, run = _entry_points[code]
    handle = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(create)(threads)
    if not handle:
        raise DeviceError(f"cannot start {threads} threads; compile with a smaller threads=")
    # Without declared argument types, ctypes passes c_void_p values on at half the cost.
    function = ctypes.CFUNCTYPE(ctypes.c_int64)(run)
    function.argtypes = None  # type: ignore[assignment]
    return functools.partial(function, ctypes.c_void_p(handle))


def _forget_pools() -> None:
    global _lock
    _lock = threading.Lock()
    _pools.clear()


os.register_at_fork(after_in_child=_forget_pools)
