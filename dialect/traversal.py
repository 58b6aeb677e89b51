"""Visits nested operations."""

from __future__ import annotations

from collections.abc import Iterator

from devir.dialect.mlir import ir


def nested_operations(root: ir.Operation) -> list[ir.Operation]:
    """`root` and all the operations inside it, in the order of the text."""
    found: list[ir.Operation] = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def blocks_of(operation: ir.Operation) -> Iterator[ir.Block]:
    return (block for region in operation.regions for block in region.blocks)
