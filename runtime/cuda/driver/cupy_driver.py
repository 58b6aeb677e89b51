"""Real GPUs, through CuPy's thin wrappers of the CUDA runtime and driver."""

from __future__ import annotations

import functools
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from devir.runtime.cuda.driver import gather, libcuda, statuses
from devir.runtime.cuda.driver.interface import (
    CaptureInvalidated,
    Direction,
    Driver,
    Extents,
    Geometry,
    Handle,
    Properties,
)
from devir.runtime.cuda.driver.lifetimes import Lifetimes
from devir.runtime.cuda.driver.modules import choose_modules
from devir.runtime.cuda.driver.statuses import relaxed, reporting
from devir.runtime.errors import DeviceError, install_hint
from devir.runtime.memory.layout import StridedView
from devir.runtime.plan import CudaCode

if TYPE_CHECKING:
    from devir.runtime.cuda.libraries.routine import CudaRoutine

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute


class _Graph(NamedTuple):
    executable: Handle
    nodes: list[int]
    source: Handle  # The nodes are its.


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
            if error.status != statuses.NO_DEVICE:
                raise DeviceError(
                    f"there is no usable NVIDIA driver ({error}); install or update it"
                ) from None
            self.count = 0
        if not self.count:
            raise DeviceError("the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES")
        self._contexts: dict[int, int] = {}
        self._peers: set[tuple[int, int]] = set()
        self._gathers: dict[tuple[int, int, int], _Kernel] = {}
        self.libcuda = libcuda.Libcuda()
        self._lifetimes = Lifetimes(self._runtime, self._driver, self.libcuda)
        self._owned = self._lifetimes.owned

    @reporting
    def properties(self, ordinal: int) -> Properties:
        found = self._runtime.getDeviceProperties(ordinal)
        return Properties(found["name"].decode(), found["totalGlobalMem"], (found["major"], found["minor"]))

    @reporting
    def free_memory(self, ordinal: int) -> int:
        with self.on(ordinal):
            return self._runtime.memGetInfo()[0]

    # Devices are switched by context. `setDevice` starts the device that it is given, so going back with it
    # would take memory on cuda:0 in a process that never used that GPU.

    @reporting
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

    @reporting
    def selection(self) -> int:
        return self._driver.ctxGetCurrent()

    @reporting
    def restore(self, selection: int) -> None:
        self._driver.ctxSetCurrent(selection)

    @relaxed
    def allocate(self, nbytes: int, pinned: bool) -> Handle:
        try:
            return self._allocate(nbytes, pinned)
        except MemoryError:
            self._lifetimes.close_spare_libraries()
            _release_pools()
        return self._allocate(nbytes, pinned)

    def _allocate(self, nbytes: int, pinned: bool) -> Handle:
        runtime = self._runtime
        try:
            if pinned:
                return self._owned(
                    runtime.hostAlloc(nbytes, runtime.hostAllocPortable), runtime.freeHost, True
                )
            return self._owned(runtime.malloc(nbytes), runtime.free, True)
        except runtime.CUDARuntimeError as error:
            if error.status == statuses.OUT_OF_MEMORY:
                raise MemoryError from None
            raise

    @reporting
    def new_stream(self) -> Handle:
        runtime = self._runtime
        return self._owned(runtime.streamCreateWithFlags(runtime.streamNonBlocking), runtime.streamDestroy)

    @reporting
    def new_event(self, timed: bool = False) -> Handle:
        flags = self._runtime.eventDefault if timed else self._runtime.eventDisableTiming
        return self._owned(self._runtime.eventCreateWithFlags(flags), self._runtime.eventDestroy)

    @reporting
    def new_fence(self) -> Handle:
        return self._lifetimes.fence()

    @reporting
    def record(self, event: Handle, stream: int, external: bool = False) -> None:
        (self.libcuda.record_external if external else self._runtime.eventRecord)(event.value, stream)

    @reporting
    def wait(self, event: Handle, stream: int, external: bool = False) -> None:
        self._runtime.streamWaitEvent(stream, event.value, libcuda.EVENT_EXTERNAL if external else 0)

    @relaxed
    def finish_event(self, event: Handle) -> None:
        self._runtime.eventSynchronize(event.value)

    @relaxed
    def finish_stream(self, stream: int) -> None:
        self._runtime.streamSynchronize(stream)

    @reporting
    def seconds_between(self, start: Handle, end: Handle) -> float:
        return self._runtime.eventElapsedTime(start.value, end.value) / 1000

    @reporting
    def copy(self, target: int, source: int, nbytes: int, direction: Direction, stream: int) -> None:
        self._runtime.memcpyAsync(target, source, nbytes, int(direction), stream)

    @reporting
    def copy_from_peer(self, target: int, source: int, peer: int, nbytes: int, stream: int) -> None:
        runtime = self._runtime
        ordinal = runtime.getDevice()
        # Without access, CUDA copies through the host.
        if (ordinal, peer) not in self._peers and runtime.deviceCanAccessPeer(ordinal, peer):
            try:
                runtime.deviceEnablePeerAccess(peer)
            except runtime.CUDARuntimeError as error:
                if error.status not in (statuses.PEER_ALREADY_ENABLED, statuses.TOO_MANY_PEERS):
                    raise
        self._peers.add((ordinal, peer))
        runtime.memcpyPeerAsync(target, ordinal, source, peer, nbytes, stream)

    @reporting
    def clear(self, address: int, nbytes: int, stream: int) -> None:
        self._runtime.memsetAsync(address, 0, nbytes, stream)

    def gather(self, target: int, source: int, view: StridedView, stream: int) -> None:
        rank, word, parameters, geometry = gather.arguments(target, source, view)
        key = self.selection(), rank, word
        if key not in self._gathers:
            self._gathers[key] = self.load(CudaCode((gather.ptx(rank, word),), "", {}), [gather.NAME])[
                gather.NAME
            ]
        first = parameters.buffer_info()[0]
        pointers = array("q", range(first, first + 8 * len(parameters), 8))
        self.launch(self._gathers[key], geometry, pointers, Extents(), stream)

    @relaxed
    def load(self, code: CudaCode, names: Sequence[str]) -> dict[str, Any]:
        if not code.ptx:
            raise DeviceError(f"this program has no code for real GPUs: {code.no_ptx}")
        driver, kernels = self._driver, {}
        for text, defined in choose_modules(code, names, self.properties(self._runtime.getDevice())):
            module = self._owned(driver.moduleLoadData(text.encode()), driver.moduleUnload, True)
            for name in defined:
                kernels[name] = _Kernel(driver.moduleGetFunction(module.value, name), module)
        return kernels

    @reporting
    def launch(
        self, kernel: _Kernel, geometry: Geometry, pointers: array[int], extents: Extents, stream: int
    ) -> None:
        blocks, threads, shared = geometry
        if shared > kernel.allowed_shared_bytes:
            self._allow_shared(kernel, shared)
        self._driver.launchKernel(
            kernel.function, blocks, 1, 1, threads, 1, 1, shared, stream, pointers.buffer_info()[0], 0
        )

    def _allow_shared(self, kernel: _Kernel, nbytes: int) -> None:
        self._driver.funcSetAttribute(kernel.function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)
        kernel.allowed_shared_bytes = nbytes

    @relaxed
    def open_library(self, library: Any, most: int | None = None) -> Handle:
        runtime = self._runtime
        nbytes = library.workspace_bytes(runtime.getDeviceProperties(runtime.getDevice())["major"])
        nbytes = nbytes if most is None else min(nbytes, most)

        def make() -> Any:
            try:
                workspace = self.allocate(nbytes, False)
            except MemoryError:
                raise DeviceError(
                    f"cannot start {library.__name__}: {statuses.REMEDIES[statuses.OUT_OF_MEMORY]}"
                ) from None
            return library(functools.partial(self._owned, when_idle=True), workspace, nbytes)

        return self._lifetimes.library((library, nbytes), make)

    def call(self, routine: CudaRoutine, opened: Handle, stream: int) -> None:
        routine.call(opened.value, stream)

    @reporting
    def capture_of(self, stream: int) -> int | None:
        return self.libcuda.capture_number(stream)

    @reporting
    def kernel_node(
        self, kernel: _Kernel, geometry: Geometry, pointers: array[int], extents: Extents
    ) -> libcuda.Node:
        blocks, threads, shared = geometry
        if shared > kernel.allowed_shared_bytes:
            self._allow_shared(kernel, shared)
        parameters = libcuda.KernelNodeParams(
            kernel.function, blocks, 1, 1, threads, 1, 1, shared, pointers.buffer_info()[0]
        )
        return self.libcuda.kernel_node(parameters, pointers)

    @reporting
    def capture(self, enqueue: Callable[[int], object], stream: int) -> libcuda.Node | None:
        runtime = self._runtime
        # The relaxed mode lets other code, in any thread, allocate meanwhile.
        runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
        try:
            enqueue(stream)
        finally:
            try:
                graph = self._owned(runtime.streamEndCapture(stream), runtime.graphDestroy)
            except runtime.CUDARuntimeError as error:
                if (
                    error.status == statuses.CAPTURE_INVALIDATED
                ):  # It is also why `enqueue` failed, if that did.
                    raise CaptureInvalidated(str(error)) from None
                raise
        return self.libcuda.child_node(graph.value, graph) if self.libcuda.node_count(graph.value) else None

    @relaxed
    def instantiate(self, nodes: Sequence[libcuda.Node]) -> _Graph:
        runtime = self._runtime
        source = self._owned(self.libcuda.new_graph(), runtime.graphDestroy)
        added: list[int] = []
        for node in nodes:
            added.append(node.add_to(source.value, after=added[-1:]))
        return _Graph(
            self._owned(runtime.graphInstantiate(source.value), runtime.graphExecDestroy), added, source
        )

    def update(self, graph: _Graph, position: int, node: libcuda.Node) -> bool:
        return node.replace(graph.executable.value, graph.nodes[position])

    @reporting
    def replay(self, graph: _Graph, stream: int) -> None:
        self._runtime.graphLaunch(graph.executable.value, stream)


def _release_pools() -> None:
    """CuPy and PyTorch keep the memory of dropped tensors, where CUDA cannot give it to anyone else."""
    sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
