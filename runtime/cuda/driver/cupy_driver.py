"""Real GPUs, through CuPy's thin wrappers of the CUDA runtime and driver."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from devir.runtime.cuda.driver import gather
from devir.runtime.cuda.driver.interface import Direction, Driver, Extents, Geometry, Handle, Properties
from devir.runtime.cuda.driver.modules import choose_modules
from devir.runtime.cuda.libraries.routine import CudaRoutine
from devir.runtime.errors import DeviceError, install_hint
from devir.runtime.memory.layout import View
from devir.runtime.plan import CudaCode

# CUDA's error numbers, which are the same in its runtime and its driver.
_OUT_OF_MEMORY, _NO_DEVICE, _PEER_ALREADY_ENABLED, _TOO_MANY_PEERS = 2, 100, 704, 711
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute
_REMEDIES = {
    _OUT_OF_MEMORY: "the GPU is out of memory; free some, or use smaller sizes",
    209: "this GPU is too old for the program's code",
    218: "this GPU or its driver is too old for the program's code",
    222: "the NVIDIA driver is too old for the program's code; update it",
}

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _reporting(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """CuPy's errors are RuntimeErrors with a `status`."""

    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return method(*args, **kwargs)
        except RuntimeError as error:
            if not hasattr(error, "status"):
                raise
            remedy = _REMEDIES.get(
                error.status, "run the program under devir.emulate_cuda() to look for a cause"
            )
            raise DeviceError(f"CUDA failed in {method.__name__}: {error}; {remedy}") from None

    return call


@dataclass
class _Kernel:
    function: int
    module: Handle
    allowed_shared_bytes: int = 48 << 10  # A kernel must opt in to more.


class CupyDriver(Driver):
    is_emulated = False

    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            if error.name == "cupy":
                raise DeviceError(f"CuPy is not installed; {install_hint('cuda')}") from None
            reason = " ".join(str(error).replace("=", "").split())[:400]
            raise DeviceError(
                f"CuPy cannot be imported ({reason}); uninstall it and {install_hint('cuda')}"
            ) from None
        self._runtime, self._driver = cupy.cuda.runtime, cupy.cuda.driver
        try:
            self.count = self._runtime.getDeviceCount()
        except self._runtime.CUDARuntimeError as error:
            if error.status != _NO_DEVICE:
                raise DeviceError(
                    f"there is no usable NVIDIA driver ({error}); install or update it"
                ) from None
            self.count = 0
        if not self.count:
            raise DeviceError("the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES")
        self._contexts: dict[int, int] = {}
        self._peers: set[tuple[int, int]] = set()
        self._gathers: dict[tuple[int, int, int], _Kernel] = {}
        # Waiting for a whole device would break a capture, so during one, what is dropped is kept for later.
        self._capturing = threading.Lock()
        self._dropped: collections.deque[tuple[int, bool, Callable[[int], object], int]] = collections.deque()

    @_reporting
    def properties(self, ordinal: int) -> Properties:
        found = self._runtime.getDeviceProperties(ordinal)
        return Properties(found["name"].decode(), found["totalGlobalMem"], (found["major"], found["minor"]))

    # Devices are switched by context. `setDevice` starts the device that it is given, so going back with it
    # would take memory on cuda:0 in a process that never used that GPU.

    @_reporting
    def select(self, ordinal: int) -> None:
        self._driver.ctxSetCurrent(self._contexts.get(ordinal) or self._start(ordinal))

    def _start(self, ordinal: int) -> int:
        """The device's primary context. Another thread asks, so that this one's choice of device stays."""
        context: Future[int] = Future()

        def find() -> None:
            try:
                self._runtime.setDevice(ordinal)
                self._runtime.memGetInfo()  # Before CUDA 12, only a call that needs it makes it.
                context.set_result(self._driver.ctxGetCurrent())
            except Exception as error:
                context.set_exception(error)

        threading.Thread(target=find).start()
        return self._contexts.setdefault(ordinal, context.result())

    @_reporting
    def selection(self) -> int:
        return self._driver.ctxGetCurrent()

    @_reporting
    def restore(self, selection: int) -> None:
        self._driver.ctxSetCurrent(selection)

    def _owned(self, value: int, destroy: Callable[[int], object], when_idle: bool = False) -> Handle:
        """CUDA itself keeps streams, events and graphs until their work ends. The rest goes `when_idle`."""
        return Handle(value, functools.partial(self._drop, self.selection(), when_idle, destroy))

    def _drop(self, *dropped: Any) -> None:
        self._dropped.append(dropped)
        if sys is not None and not sys.is_finalizing():
            self._destroy_dropped()

    def _destroy_dropped(self) -> None:
        while self._dropped and self._capturing.acquire(blocking=False):
            # A destructor has nobody to tell, and a broken context fails the next call too.
            try:
                with contextlib.suppress(RuntimeError, IndexError):
                    self._destroy(*self._dropped.popleft())
            finally:
                self._capturing.release()

    def _destroy(self, context: int, when_idle: bool, destroy: Callable[[int], object], value: int) -> None:
        previous = self.selection()
        try:
            self.restore(context)
            if when_idle:
                self._runtime.deviceSynchronize()
            destroy(value)
        finally:
            self.restore(previous)

    @_reporting
    def allocate(self, nbytes: int, pinned: bool) -> Handle:
        runtime = self._runtime
        try:
            if pinned:
                return self._owned(
                    runtime.hostAlloc(nbytes, runtime.hostAllocPortable), runtime.freeHost, True
                )
            return self._owned(runtime.malloc(nbytes), runtime.free, True)
        except runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError from None
            raise

    @_reporting
    def new_stream(self) -> Handle:
        runtime = self._runtime
        return self._owned(runtime.streamCreateWithFlags(runtime.streamNonBlocking), runtime.streamDestroy)

    @_reporting
    def new_event(self, timed: bool = False) -> Handle:
        flags = self._runtime.eventDefault if timed else self._runtime.eventDisableTiming
        return self._owned(self._runtime.eventCreateWithFlags(flags), self._runtime.eventDestroy)

    @_reporting
    def record(self, event: Handle, stream: int) -> None:
        self._runtime.eventRecord(event.value, stream)

    @_reporting
    def wait(self, event: Handle, stream: int) -> None:
        self._runtime.streamWaitEvent(stream, event.value)

    @_reporting
    def finish_event(self, event: Handle) -> None:
        self._runtime.eventSynchronize(event.value)

    @_reporting
    def finish_stream(self, stream: int) -> None:
        self._runtime.streamSynchronize(stream)

    @_reporting
    def seconds_between(self, start: Handle, end: Handle) -> float:
        return self._runtime.eventElapsedTime(start.value, end.value) / 1000

    @_reporting
    def copy(self, target: int, source: int, nbytes: int, direction: Direction, stream: int) -> None:
        self._runtime.memcpyAsync(target, source, nbytes, int(direction), stream)

    @_reporting
    def copy_from_peer(self, target: int, source: int, peer: int, nbytes: int, stream: int) -> None:
        runtime = self._runtime
        ordinal = runtime.getDevice()
        # Without access, CUDA copies through the host.
        if (ordinal, peer) not in self._peers and runtime.deviceCanAccessPeer(ordinal, peer):
            try:
                runtime.deviceEnablePeerAccess(peer)
            except runtime.CUDARuntimeError as error:
                if error.status not in (_PEER_ALREADY_ENABLED, _TOO_MANY_PEERS):
                    raise
        self._peers.add((ordinal, peer))
        runtime.memcpyPeerAsync(target, ordinal, source, peer, nbytes, stream)

    @_reporting
    def clear(self, address: int, nbytes: int, stream: int) -> None:
        self._runtime.memsetAsync(address, 0, nbytes, stream)

    def gather(self, target: int, source: int, view: View, stream: int) -> None:
        rank, word, parameters, geometry = gather.arguments(target, source, view)
        key = self.selection(), rank, word
        if key not in self._gathers:
            self._gathers[key] = self.load(CudaCode((gather.ptx(rank, word),), "", {}), [gather.NAME])[
                gather.NAME
            ]
        first = parameters.buffer_info()[0]
        pointers = array("q", range(first, first + 8 * len(parameters), 8))
        self.launch(self._gathers[key], geometry, pointers, Extents(), stream)

    @_reporting
    def load(self, code: CudaCode, names: Sequence[str]) -> dict[str, Any]:
        if not code.ptx:
            raise DeviceError(f"this program has no code for real GPUs: {code.no_ptx}")
        driver, kernels = self._driver, {}
        for text, defined in choose_modules(code, names, self.properties(self._runtime.getDevice())):
            module = self._owned(driver.moduleLoadData(text.encode()), driver.moduleUnload, True)
            for name in defined:
                kernels[name] = _Kernel(driver.moduleGetFunction(module.value, name), module)
        return kernels

    @_reporting
    def launch(
        self, kernel: _Kernel, geometry: Geometry, pointers: array[int], extents: Extents, stream: int
    ) -> None:
        grid, block = (geometry.blocks, 1, 1), (geometry.threads, 1, 1)
        shared = geometry.shared_bytes
        if shared > kernel.allowed_shared_bytes:
            self._driver.funcSetAttribute(kernel.function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
            kernel.allowed_shared_bytes = shared
        self._driver.launchKernel(
            kernel.function, *grid, *block, shared, stream, pointers.buffer_info()[0], 0
        )

    @_reporting
    def open_library(self, library: Any, most: int | None = None) -> Any:
        runtime = self._runtime
        nbytes = library.workspace_bytes(runtime.getDeviceProperties(runtime.getDevice())["major"])
        nbytes = nbytes if most is None else min(nbytes, most)
        workspace = self._owned(runtime.malloc(nbytes), runtime.free, True)
        return library(lambda handle, destroy: self._owned(handle, destroy, True), workspace, nbytes)

    def call(self, routine: CudaRoutine, opened: Any, stream: int) -> None:
        routine.call(opened, stream)

    @_reporting
    def capture(self, enqueue: Callable[[int], object]) -> Handle:
        # The caller's stream may be the default one, which cannot be captured.
        runtime, stream = self._runtime, self.new_stream()
        with self._capturing:
            # The relaxed mode lets other code, in any thread, allocate meanwhile.
            runtime.streamBeginCapture(stream.value, runtime.streamCaptureModeRelaxed)
            try:
                enqueue(stream.value)
            except BaseException:
                with contextlib.suppress(runtime.CUDARuntimeError):
                    runtime.graphDestroy(runtime.streamEndCapture(stream.value))
                raise
            graph = self._owned(runtime.streamEndCapture(stream.value), runtime.graphDestroy)
        return self._owned(runtime.graphInstantiate(graph.value), runtime.graphExecDestroy)

    @_reporting
    def replay(self, graph: Handle, stream: int) -> None:
        self._runtime.graphLaunch(graph.value, stream)
