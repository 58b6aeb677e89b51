"""CUDA's answers to the passes."""

from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Graph, Node
from devir.dialect.module import Module
from devir.dialect.ops.linear import Matmul
from devir.lowering.backends.cuda.kernels import gemm
from devir.lowering.backends.cuda.launcher import CudaLauncher
from devir.lowering.backends.cuda.ptx import compile_kernels
from devir.lowering.backends.interface import Backend, Launcher
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.host.builder import HostBuilder, find_kernels
from devir.runtime.plan import CudaCode


class CudaBackend(Backend):
    def prepare(self, builder: OpBuilder, node: Node) -> Array | None:
        if not isinstance(node.op, Matmul):
            return None
        a, b = inputs_of(builder, node)
        return gemm.prepare(a, b, node.type.dtype)

    def reads_in_place(self, graph: Graph, node: Node, position: int) -> bool:
        return not isinstance(node.op, Matmul) or gemm.reads_in_place(graph, node.inputs[position])

    def launcher(self, host: HostBuilder) -> Launcher:
        return CudaLauncher(host)

    def compile(self, module: Module) -> CudaCode | None:
        kernels = find_kernels(module, "cuda")
        return None if kernels is None else compile_kernels(kernels)


BACKEND = CudaBackend()
