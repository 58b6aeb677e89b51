"""The CPU's answers to the passes, and its way to object code."""

from __future__ import annotations

import functools

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.ops.convolution import Convolution, DepthwiseConvolution, WinogradConvolution
from devir.dialect.ops.linear import Attention, Matmul, PackedMatmul
from devir.dialect.ops.reductions import Reduction
from devir.dialect.ops.views import Slice
from devir.lowering.backends.cpu.function import KernelModule
from devir.lowering.backends.cpu.gemm import packing
from devir.lowering.backends.cpu.kernels import attention, depthwise
from devir.lowering.backends.cpu.kernels.sort import sort_partly
from devir.lowering.backends.cpu.kernels.split_reduction import split_reduction
from devir.lowering.backends.cpu.launcher import CpuLauncher
from devir.lowering.backends.cpu.target import Target, target_of
from devir.lowering.backends.cpu.thread_pool import define_pool
from devir.lowering.backends.interface import Backend, Launcher
from devir.lowering.codegen import llvm_ir
from devir.lowering.codegen.cache import cached
from devir.lowering.framework.rewrite import inputs_of
from devir.lowering.host.builder import HostBuilder, find_kernels
from devir.runtime.plan import CpuCode


class CpuBackend(Backend):
    reads_padding = True

    def keeps(self, graph: Graph, node: Node) -> bool:
        return (
            attention.has_kernel(graph, node)
            if isinstance(node.op, Attention)
            else isinstance(node.op, Convolution)
        )

    def prepare(self, builder: OpBuilder, node: Node) -> Array | None:
        target = target_of(builder.graph.function)
        if isinstance(node.op, Reduction):
            return split_reduction(node.op, *inputs_of(builder, node))
        if isinstance(node.op, Slice):
            return sort_partly(builder, node.op, node.inputs[0])
        if isinstance(node.op, Matmul):
            return packing.product(target, *inputs_of(builder, node)).cast(node.type.dtype)
        if isinstance(node.op, Convolution):
            return packing.pack_convolution(target, node.op, *inputs_of(builder, node)).cast(node.type.dtype)
        return None

    def takes_epilogue(self, node: Node) -> bool:
        return isinstance(node.op, Attention | DepthwiseConvolution | PackedMatmul | WinogradConvolution)

    def reads_in_place(self, graph: Graph, node: Node, position: int) -> bool:
        if isinstance(node.op, PackedMatmul):
            return packing.reads_in_place(graph, node, position)
        if isinstance(node.op, DepthwiseConvolution):
            return depthwise.reads_in_place(graph, node, position)
        return not isinstance(node.op, WinogradConvolution)

    def launcher(self, host: HostBuilder) -> Launcher:
        return CpuLauncher(host)

    def compile(self, module: Module) -> CpuCode:
        target, kernels = target_of(module.entries()[0]), find_kernels(module, "cpu")
        objects = () if kernels is None else (_kernels(kernels, target),)
        return CpuCode(objects, _pool(target), target.triple, target.features)


def _kernels(kernels: ir.Operation, target: Target) -> bytes:
    return cached(
        lambda: _object_code(kernels.clone(ip=False).operation, target), "cpu", target.name, kernels
    )


def _object_code(kernels: ir.Operation, target: Target) -> bytes:
    machine = llvm_ir.target_machine(target.triple, target.llvm_cpu)
    module = llvm_ir.translate(kernels)
    llvm_ir.optimize(module, machine, level=1)  # The next level takes twice as long, for no faster code.
    return machine.emit_object(module)


@functools.cache
def _pool(target: Target) -> bytes:
    return cached(lambda: _build_pool(target), "cpu pool", target.name)


def _build_pool(target: Target) -> bytes:
    module = ir.Module.create()
    define_pool(KernelModule(module.operation, target))
    return _object_code(module.operation, target)


BACKEND = CpuBackend()
