"""The native thread pools. Programs with the same number of threads share one, which ends with the last."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable

from devir.runtime.cpu.linker import Library, link
from devir.runtime.errors import DeviceError

# Takes a frame and a command list, both as c_void_p, and is `devir_run` on one pool.
Run = Callable[[ctypes.c_void_p, ctypes.c_void_p], int]

_lock = threading.Lock()
_handles: weakref.WeakValueDictionary[tuple[bytes, int], ctypes.c_void_p] = weakref.WeakValueDictionary()
# Those whose code, from a version-1 file, cannot end them.
_everlasting: list[ctypes.c_void_p] = []


def pool(code: bytes, threads: int) -> Run:
    """The pool of `threads` threads that runs `code`. It is no use in a forked child: ask again there."""
    with _lock:
        library = _library(code)
        if (handle := _handles.get((code, threads))) is None:
            handle = _handles[code, threads] = _start(library, threads)
    # Without declared argument types, ctypes passes c_void_p values on at half the cost.
    function = ctypes.CFUNCTYPE(ctypes.c_int64)(library["devir_run"])
    function.argtypes = None  # type: ignore[assignment]
    return functools.partial(function, handle)


@functools.cache
def _library(code: bytes) -> Library:
    library = link([code], ["devir_pool_create", "devir_run"])
    # Threads may still be in it while Python shuts down, so it is never unloaded.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def _start(library: Library, threads: int) -> ctypes.c_void_p:
    address = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(library["devir_pool_create"])(threads)
    if not address:
        raise DeviceError(f"cannot start {threads} threads; compile with a smaller threads=")
    handle = ctypes.c_void_p(address)
    if "devir_pool_destroy" in library:
        weakref.finalize(handle, _stop, library, address, os.getpid()).atexit = False
    else:
        _everlasting.append(handle)
    return handle


def _stop(library: Library, address: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child does not have the threads.
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["devir_pool_destroy"])(address)


def _forget_pools() -> None:
    global _lock
    _lock = threading.Lock()
    _handles.clear()


os.register_at_fork(after_in_child=_forget_pools)
