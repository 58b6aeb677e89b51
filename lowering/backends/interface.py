"""What the passes ask of a device type. A back end is `devir.lowering.backends.<type>.backend.BACKEND`."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any, Protocol

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.device import DeviceType

if TYPE_CHECKING:
    from devir.lowering.host.builder import HostBuilder


class Launcher(Protocol):
    def launch(self, fusion: Fusion, output: ir.Value) -> ir.Operation:
        """Write the kernels and the host ops that compute `fusion` into `output`, and give the last op."""


class Backend:
    # Whether `reads_in_place` looks through pads as well as views.
    reads_padding = False

    def keeps(self, graph: Graph, node: Node) -> bool:
        """Whether it has a kernel for this composite op, which is otherwise decomposed."""
        return False

    def prepare(self, builder: OpBuilder, node: Node) -> Array | None:
        """A replacement for `node` in the form that its kernels want, or None."""
        return None

    def takes_epilogue(self, node: Node) -> bool:
        """Whether the kernel of this matmul or the like can go on to compute pointwise ops."""
        return False

    def reads_in_place(self, graph: Graph, node: Node, position: int) -> bool:
        """Whether the kernel of this matmul or the like can read an input through its views."""
        return False

    def launcher(self, host: HostBuilder) -> Launcher:
        raise NotImplementedError

    def compile(self, module: Module) -> Any:
        """The machine code of its kernels in a lowered module."""
        raise NotImplementedError


@functools.cache
def backend_for(device_type: DeviceType) -> Backend:
    return importlib.import_module(f"devir.lowering.backends.{device_type}.backend").BACKEND


def backend_of(node: Node) -> Backend:
    device = node.type.device
    if device is None or device.index is None:
        remedy = "run --resolve-default-device and --assign-devices first"
        raise CompileError.at(node.location, f"'{node.op.full_name}' op has no definite device; {remedy}")
    return backend_for(device.type)
