"""The back end of each device type, and the choice of a kernel from its table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.diagnostics import CompileError, Invalid
from devir.dialect.graph import Graph, Node
from devir.dialect.module import Module
from devir.lowering.backends.cpu import backend as cpu
from devir.lowering.backends.cuda import backend as cuda
from devir.lowering.backends.kernel import Kernel, Schedule
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.legality import verify_fusion


@dataclass(frozen=True)
class Backend:
    # Where several could do, the first is taken.
    kernels: Sequence[type[Kernel]]
    # The record of its machine code for a lowered module, or None if that has no kernels for it.
    compile: Callable[[Module], Any]

    def prepare(self, builder: OpBuilder, node: Node) -> Array | None:
        for kernel in self.kernels:
            if isinstance(node.op, kernel.prepares) and (found := kernel.prepare(builder, node)) is not None:
                return found.cast(node.type.dtype)
        return None

    def kernels_for(self, graph: Graph, anchor: Node | None) -> list[type[Kernel]]:
        if anchor is None:
            return [kernel for kernel in self.kernels if not kernel.computes]
        return [
            each for each in self.kernels if type(anchor.op) in each.computes and each.supports(graph, anchor)
        ]

    def handles(self, graph: Graph, node: Node) -> bool:
        """Whether a kernel computes or prepares this op. A composite op is otherwise decomposed."""
        return any(isinstance(node.op, each.prepares) for each in self.kernels) or bool(
            self.kernels_for(graph, node)
        )


_BACKENDS = {"cpu": Backend(cpu.KERNELS, cpu.compile), "cuda": Backend(cuda.KERNELS, cuda.compile)}


def register_backend(name: str, backend: Backend) -> None:
    """Adds the back end for the device type `name`."""
    _BACKENDS[name] = backend


def backend_for(name: str) -> Backend:
    return _BACKENDS[name]


def backend_of(node: Node) -> Backend:
    device = node.type.device
    if device is None or device.index is None:
        remedy = "run --resolve-default-device and --assign-devices first"
        raise CompileError.at(node.location, f"'{node.op.full_name}' op has no definite device; {remedy}")
    if str(device.type) not in _BACKENDS:
        raise CompileError.at(node.location, f"{device} has no back end; add one with register_backend")
    return backend_for(str(device.type))


def anchor_kernel(graph: Graph, anchor: Node) -> type[Kernel]:
    """The kernel whose abilities fusion goes by."""
    for kernel in backend_of(anchor).kernels_for(graph, anchor):
        return kernel
    raise _no_kernel(anchor)


def _no_kernel(node: Node) -> CompileError:
    remedy = "run --decompose and --prepare-layouts before --fuse"
    return CompileError.at(
        node.location, f"'{node.op.full_name}' op has no kernel on {node.type.device}; {remedy}"
    )


def build_kernel(fusion: Fusion, schedule: Schedule) -> Kernel:
    """The kernel that `schedule` names, or else the first that suits."""
    table = backend_of(fusion.root).kernels_for(fusion.graph, fusion.anchor)
    named = [kernel for kernel in table if kernel.name == schedule.written.get("kernel")]

    def suits(kernel: type[Kernel]) -> bool:
        verify_fusion(fusion, kernel)
        return kernel.suits(fusion)

    chosen = next(filter(suits, named + table), None)
    if chosen is None:
        raise _no_kernel(fusion.anchor or fusion.root)
    try:
        schedule.choose("kernel", chosen.name, [kernel.name for kernel in table if kernel not in named])
        kernel = chosen(fusion, schedule)
        for name in schedule.written.keys() - schedule.chosen.keys():
            raise Invalid(
                f"has '{name}' in its schedule, but its kernel takes only {', '.join(schedule.chosen)}"
            )
    except Invalid as error:
        raise CompileError.at(fusion.fused.location, f"'devir.fused' op {error}") from None
    return kernel
