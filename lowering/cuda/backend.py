"""CUDA's answers to the passes."""

from __future__ import annotations

from devir.dialect.array import Array
from devir.dialect.graph import Graph, Node
from devir.dialect.module import Module
from devir.dialect.ops.linear import Matmul
from devir.dialect.writer import Writer
from devir.lowering.backend import Backend, Launcher
from devir.lowering.cuda import blas
from devir.lowering.cuda.launcher import CudaLauncher
from devir.lowering.cuda.ptx import compile_kernels
from devir.lowering.host import HostWriter, find_kernels
from devir.lowering.rewriting import inputs_of
from devir.runtime.plan import CudaCode


class CudaBackend(Backend):
    def prepare(self, writer: Writer, node: Node) -> Array | None:
        if not isinstance(node.op, Matmul):
            return None
        a, b = inputs_of(writer, node)
        return blas.prepare(a, b, node.type.dtype)

    def reads_in_place(self, graph: Graph, node: Node, position: int) -> bool:
        return not isinstance(node.op, Matmul) or blas.reads_in_place(graph, node.inputs[position])

    def launcher(self, host: HostWriter) -> Launcher:
        return CudaLauncher(host)

    def compile(self, module: Module) -> CudaCode | None:
        kernels = find_kernels(module, "cuda")
        return None if kernels is None else compile_kernels(kernels)


BACKEND = CudaBackend()
