"""Finds the kernels that can write straight into the argument that they update.

Those are the scatters and reshapes that lead from an argument to the result that is written to it, if nothing
needs a value of that chain once the next scatter has run.
"""

from __future__ import annotations

from dataclasses import dataclass

from devir.dialect.function.state import writes_of
from devir.dialect.graph import Graph
from devir.dialect.mlir import ir
from devir.dialect.ops.indexing import Scatter
from devir.dialect.ops.views import Reshape
from devir.lowering.fusion.fusion import Fusion


@dataclass(frozen=True)
class _Link:
    """A kernel whose result may take the place of `source`."""

    source: ir.Value
    result: ir.Value
    scatters: bool


def arrange_in_place(graph: Graph) -> dict[ir.Value, ir.Value]:
    """From each result that is to use the buffer of an input, to that input. It may reorder the ops."""
    returned, arguments = graph.returned(), graph.function.arguments
    chains = {
        position: chain
        for position, target in writes_of(graph.function).items()
        if (chain := _chain(graph, arguments[target], returned[position]))
    }
    if not chains:
        return {}
    _hoist_before_scatters(graph, [link for chain in chains.values() for link in chain])
    order = {operation.operation: at for at, operation in enumerate(graph.block)}
    return {
        link.result: link.source
        for position, chain in chains.items()
        if _is_safe(chain, position, order)
        for link in chain
    }


def _chain(graph: Graph, argument: ir.Value, value: ir.Value) -> list[_Link]:
    """From the last link to the first; none if `value` comes about in another way."""
    chain = []
    while value != argument:
        if isinstance(value, ir.BlockArgument) or value.owner.name != "devir.fused":
            return []
        fusion = Fusion(graph, value.owner.operation)
        if len(fusion.results) > 1:
            return []
        scatters = isinstance(fusion.root.op, Scatter)
        source = fusion.root.inputs[0] if scatters else fusion.root.result
        while (node := fusion.member(source)) and isinstance(node.op, Reshape):
            source = node.inputs[0]
        if source not in fusion.buffers:
            return []
        if scatters and any(source in _origins(fusion, other) for other in fusion.root.inputs[1:]):
            return []
        chain.append(_Link(source, value, scatters))
        value = source
    return chain if any(link.scatters for link in chain) else []


def _origins(fusion: Fusion, value: ir.Value) -> list[ir.Value]:
    """The buffers that `value` comes from."""
    node = fusion.member(value)
    return fusion.part([node]).buffers if node else [value]


def _is_safe(chain: list[_Link], position: int, order: dict[ir.Operation, int]) -> bool:
    deadline = len(order) - 1  # A value that is also returned would need memory of its own.
    for use in chain[0].result.uses:
        if order[_top_level(use)] == deadline and use.operand_number != position:
            return False
    for link in chain:
        writer = link.result.owner.operation
        deadline = order[writer] if link.scatters else deadline
        if any(order[reader] >= deadline for reader in map(_top_level, link.source.uses) if reader != writer):
            return False
    return True


def _top_level(use: ir.OpOperand) -> ir.Operation:
    operation = use.owner.operation
    return operation.parent if operation.parent.name == "devir.fused" else operation


def _body(operation: ir.Operation) -> list[ir.Operation]:
    if operation.name != "devir.fused":
        return [operation]
    return [inner.operation for inner in operation.regions[0].blocks[0]]


def _hoist_before_scatters(graph: Graph, links: list[_Link]) -> None:
    """Move what reads an old value, and what can fail, ahead of every write that it does not depend on."""
    late = {link.result for link in links if link.scatters}
    old = {link.source for link in links}
    first = None
    independent: list[tuple[ir.Operation, set[ir.Value]]] = []
    for operation in [each.operation for each in graph.block][:-1]:
        inputs = {value for inner in _body(operation) for value in inner.operands}
        if late.isdisjoint(inputs) and late.isdisjoint(operation.results):
            independent += [(operation, inputs)] if first else []
        else:
            first = first or operation
            late.update(operation.results)
    needed: set[ir.Value] = set()
    hoisted = []
    for operation, inputs in reversed(independent):
        nodes = graph.nodes(_body(operation))
        can_fail = any(node.op.can_fail(node.type) for node in nodes)
        if can_fail or not old.isdisjoint(inputs) or not needed.isdisjoint(operation.results):
            needed |= inputs
            hoisted.append(operation)
    for operation in reversed(hoisted):
        operation.move_before(first)
