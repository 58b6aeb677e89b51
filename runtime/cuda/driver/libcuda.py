"""The functions of NVIDIA's driver that CuPy does not wrap, through ctypes. CUDA 12.0 has them all."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

EVENT_EXTERNAL = 1  # CU_EVENT_RECORD_EXTERNAL and CU_EVENT_WAIT_EXTERNAL
RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuEventRecordWithFlags": (c_void_p, c_void_p, c_uint),
    "cuGraphAddChildGraphNode": (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "cuGraphAddKernelNode_v2": (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "cuGraphCreate": (c_void_p, c_uint),
    "cuGraphExecChildGraphNodeSetParams": (c_void_p, c_void_p, c_void_p),
    "cuGraphExecKernelNodeSetParams_v2": (c_void_p, c_void_p, c_void_p),
    "cuGraphGetNodes": (c_void_p, c_void_p, c_void_p),
    "cuStreamGetCaptureInfo_v2": (c_void_p,) * 6,
    "cuThreadExchangeStreamCaptureMode": (c_void_p,),
}


class KernelNodeParams(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("func", c_void_p),
        *((f"{what}Dim{axis}", c_uint) for what in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint),
        *((name, c_void_p) for name in ("kernelParams", "extra", "kern", "ctx")),
    )


class DriverError(RuntimeError):
    """It has a `status`, as CuPy's errors do."""

    def __init__(self, status: int) -> None:
        super().__init__(f"CUresult {status}")
        self.status = status


def library() -> Any:
    """CuPy has loaded it already."""
    loaded = ctypes.CDLL("libcuda.so.1")
    for name, parameters in SIGNATURES.items():
        getattr(loaded, name).argtypes = parameters
    return loaded


def check(status: int) -> None:
    if status:
        raise DriverError(status)


class Node:
    """What a node does. `contents` points to memory that `held` keeps alive."""

    def __init__(self, add: Any, update: Any, contents: int, held: object) -> None:
        self._add, self._update, self._contents, self._held = add, update, contents, held

    def add_to(self, graph: int, after: list[int]) -> int:
        """The handle of a new node, which runs `after` others."""
        node, earlier = c_void_p(), (c_void_p * len(after))(*after) if after else None
        check(self._add(byref(node), graph, earlier, len(after), self._contents))
        return node.value or 0

    def replace(self, executable: int, node: int) -> bool:
        """Whether CUDA accepted it in place of a node of an executable graph."""
        return not self._update(executable, node, self._contents)


class Libcuda:
    def __init__(self) -> None:
        self._library = library()

    def record_external(self, event: int, stream: int) -> None:
        check(self._library.cuEventRecordWithFlags(event, stream, EVENT_EXTERNAL))

    def capture_number(self, stream: int) -> int | None:
        """None if the stream is not being captured. One whose capture was invalidated may have any number."""
        status, number = c_int(), c_uint64()
        check(self._library.cuStreamGetCaptureInfo_v2(stream, byref(status), byref(number), None, None, None))
        return number.value if status.value else None

    def exchange_capture_mode(self, mode: int) -> int:
        """Set the thread's mode, and give the one that it had."""
        word = c_int(mode)
        check(self._library.cuThreadExchangeStreamCaptureMode(byref(word)))
        return word.value

    def new_graph(self) -> int:
        graph = c_void_p()
        check(self._library.cuGraphCreate(byref(graph), 0))
        return graph.value or 0

    def node_count(self, graph: int) -> int:
        count = c_size_t()
        check(self._library.cuGraphGetNodes(graph, None, byref(count)))
        return count.value

    def kernel_node(self, parameters: KernelNodeParams, held: object) -> Node:
        functions = self._library.cuGraphAddKernelNode_v2, self._library.cuGraphExecKernelNodeSetParams_v2
        return Node(*functions, ctypes.addressof(parameters), (parameters, held))

    def child_node(self, graph: int, held: object) -> Node:
        functions = self._library.cuGraphAddChildGraphNode, self._library.cuGraphExecChildGraphNodeSetParams
        return Node(*functions, graph, held)
