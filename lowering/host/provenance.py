"""Attributes of host ops that running does not need and `explain` does, and their plain form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from devir.dialect.definition.codec import integer_attribute
from devir.dialect.diagnostics import module_path_of, position_of
from devir.dialect.function.signature import Signature
from devir.dialect.function.state import states_of
from devir.dialect.mlir import func, ir
from devir.dialect.ops.creation import Full
from devir.dialect.ops.views import Pad, Stored, View
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.grouping import is_anchor
from devir.lowering.host.effects import effects_of, maker_of
from devir.lowering.placement.copies.attributes import reason_of
from devir.runtime import plan

OPS = "devir.ops"
MODULE = "devir.module"
RESULT = "devir.result"
EXAMPLE_BYTES = "devir.example_bytes"


def note_kernel(launch: ir.Operation, fusion: Fusion) -> None:
    """A kernel belongs to the module of its matmul or the like, wherever its epilogue came from."""
    working = [node for node in fusion.nodes if not isinstance(node.op, View | Pad | Stored | Full)]
    working = working or [fusion.root]
    names = [ir.StringAttr.get(node.op.name.removeprefix("packed_")) for node in working]
    launch.attributes[OPS] = ir.ArrayAttr.get(names)
    launch.attributes[RESULT] = ir.StringAttr.get(str(fusion.root.type))
    if path := module_path_of(next(filter(is_anchor, working), working[-1]).location):
        launch.attributes[MODULE] = ir.StringAttr.get(path)


def note_size(view: ir.Value, nbytes: Size) -> None:
    view.owner.attributes[EXAMPLE_BYTES] = integer_attribute(min(max(sizes.example(nbytes), 0), 2**63 - 1))


def read_notes(
    function: func.FuncOp, steps: Mapping[int, ir.Operation], slots: Mapping[ir.Value, plan.Slot]
) -> plan.Notes:
    """`steps` has the op of each position among the plan's steps."""
    signature, noted, views, devices = Signature.read(function), {}, {}, {}
    for position, operation in steps.items():
        if (effects := effects_of(operation)) is None or not effects.writes:
            continue
        (target,) = effects.writes
        if maker_of(target) and isinstance(
            size := target.owner.attributes.get(EXAMPLE_BYTES), ir.IntegerAttr
        ):
            views[slots[target]] = size.value
        devices[str(effects.stream.device)] = effects.stream.device
        ops = operation.attributes.get(OPS)
        noted[position] = plan.StepNote(
            reads=tuple(slots[buffer] for buffer in effects.reads),
            writes=slots[target],
            source=str(position_of(operation.location) or ""),
            module=_text(operation.attributes.get(MODULE)) or module_path_of(operation.location),
            ops=tuple(map(_text, ops)) if isinstance(ops, ir.ArrayAttr) else (),
            result=_text(operation.attributes.get(RESULT)),
            reason=reason_of(operation) or "",
        )
    passed = signature.types[: len(signature.types) - len(states_of(function))]
    shapes = tuple(tuple(max(sizes.example(size), 0) for size in each.shape) for each in passed)
    symbols = {symbol.name: symbol.example for symbol in signature.origins()}
    return plan.Notes(shapes, symbols, noted, views, devices)


def _text(attribute: Any) -> str:
    return attribute.value_bytes.decode(errors="replace") if isinstance(attribute, ir.StringAttr) else ""
