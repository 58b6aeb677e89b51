"""A strict stand-in for the functions of NVIDIA's driver that devir calls, and CUDA's rules of capture."""

import ctypes
import functools
import threading
import types
from dataclasses import dataclass, field

from devir.runtime.cuda.driver import libcuda

GLOBAL, RELAXED = 0, 2
INVALID_VALUE, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 1, 900, 901


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cudaError{status}")
        self.status = status


@dataclass
class Graph:
    """A chain. Each node has its handle, its kind, and the emulator's entries."""

    nodes: list = field(default_factory=list)

    def entries(self):
        return [entry for _, _, entries in self.nodes for entry in entries]


class Captures:
    """Those that are under way, by the stream in which they began."""

    def __init__(self, gpus):
        self._gpus, self._open, self._thread = gpus, {}, threading.local()

    def begin(self, stream, mode):
        self._open[stream] = self._gpus.emulator.begin_capture(stream), mode, self._gpus.ordinal()

    def end(self, stream):
        capture, _, _ = self._open.pop(stream)
        entries = capture.end()
        if not capture.is_valid:
            raise CUDARuntimeError(CAPTURE_INVALIDATED)
        return Graph([(None, "captured", [entry]) for entry in entries])

    def exchange_mode(self, mode):
        previous, self._thread.mode = getattr(self._thread, "mode", GLOBAL), mode
        return previous

    def potentially_unsafe(self):
        """Allocating, freeing and waiting."""
        if getattr(self._thread, "mode", GLOBAL) != RELAXED:
            self._refuse([capture for capture, mode, _ in self._open.values() if mode != RELAXED])

    def waiting_for_device(self):
        self._refuse([capture for capture, _, at in self._open.values() if at == self._gpus.ordinal()])

    def _refuse(self, captures):
        for capture in captures:
            capture.is_valid = False
        if captures:
            raise CUDARuntimeError(CAPTURE_UNSUPPORTED)


def fake_libcuda(gpus, driver):
    """Its functions go through ctypes, with the types that devir declares. `driver` is the fake CuPy's."""
    emulator = gpus.emulator

    def store(address, value, kind=ctypes.c_uint64):
        kind.from_address(address).value = value

    def kernel_node(address):
        given = libcuda.KernelNodeParams.from_address(address)
        grid, block = ([getattr(given, f"{what}Dim{axis}") for axis in "XYZ"] for what in ("grid", "block"))
        assert not (given.kern or given.ctx)
        launch = driver._launch(
            given.func, grid, block, given.sharedMemBytes, given.kernelParams, given.extra
        )
        return "kernel", emulator.kernel_node(*launch, gpus.extents[address])()

    def child_node(graph):
        return "child", gpus.get("graph", graph).entries()

    def add(contents, out, graph, dependencies, count, given):
        nodes = gpus.get("graph", graph).nodes
        after = list((ctypes.c_uint64 * count).from_address(dependencies)) if count else []
        assert after == [handle for handle, _, _ in nodes[-1:]], "the nodes would run at the same time"
        nodes.append((next(gpus.numbers), *contents(given)))
        store(out, nodes[-1][0])

    def update(contents, executable, node, given):
        source, instance = gpus.get("executable", executable)
        kind, entries = contents(given)
        position = [each[:2] for each in gpus.get("graph", source).nodes].index((node, kind))
        if not emulator.update(instance, position, entries.copy):
            raise CUDARuntimeError(INVALID_VALUE)

    def record(event, stream, flags):
        emulator.record(gpus.get("event", event), stream, {0: False, 1: True}[flags])

    def capture_info(stream, status, number, *unwanted):
        assert not any(unwanted)
        found = emulator.capture_of(stream or 0)
        store(status, found is not None, ctypes.c_int)
        store(number, found or 0)

    def exchange_mode(mode):
        store(mode, gpus.captures.exchange_mode(ctypes.c_int.from_address(mode).value), ctypes.c_int)

    def create(out, flags):
        assert flags == 0
        store(out, gpus.add("graph", Graph()))

    def count_nodes(graph, nodes, count):
        assert nodes is None
        store(count, len(gpus.get("graph", graph).nodes))

    functions = {
        "cuEventRecordWithFlags": record,
        "cuGraphAddChildGraphNode": functools.partial(add, child_node),
        "cuGraphAddKernelNode_v2": functools.partial(add, kernel_node),
        "cuGraphCreate": create,
        "cuGraphExecChildGraphNodeSetParams": functools.partial(update, child_node),
        "cuGraphExecKernelNodeSetParams_v2": functools.partial(update, kernel_node),
        "cuGraphGetNodes": count_nodes,
        "cuStreamGetCaptureInfo_v2": capture_info,
        "cuThreadExchangeStreamCaptureMode": exchange_mode,
    }
    return types.SimpleNamespace(**{name: _foreign(name, each) for name, each in functions.items()})


def _foreign(name, function):
    """CUDA's errors become a status. Any other is a broken rule, and is raised once ctypes has returned."""

    def call(*args):
        failures = []

        def status(*converted):
            try:
                function(*converted)
            except CUDARuntimeError as error:
                return error.status
            except Exception as error:
                failures.append(error)
            return 0

        returned = ctypes.CFUNCTYPE(ctypes.c_int, *libcuda.SIGNATURES[name])(status)(*args)
        if failures:
            raise failures.pop()
        return returned

    return call
