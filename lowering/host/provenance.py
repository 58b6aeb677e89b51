"""Where a launch or a copy came from: attributes that running does not need and `explain` does."""

from __future__ import annotations

from typing import Any

from devir.dialect.definition.codec import integer_attribute
from devir.dialect.diagnostics import module_path_of, position_of
from devir.dialect.mlir import ir
from devir.dialect.ops.views import Pad
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.placement.copies.attributes import reason_of
from devir.runtime.plan import Provenance

OPS = "devir.ops"
MODULE = "devir.module"
RESULT = "devir.result"
EXAMPLE_BYTES = "devir.example_bytes"


def describe_launch(launch: ir.Operation, fusion: Fusion) -> ir.Operation:
    """A kernel belongs to the module of its matmul or the like, wherever its epilogue came from.

    A launch that computes only a part of `fusion` has been described by that already.
    """
    if OPS in launch.attributes:
        return launch
    working = [node for node in fusion.nodes if node.op.cost and not isinstance(node.op, Pad)]
    working = working or [fusion.root]
    names = [ir.StringAttr.get(node.op.name.removeprefix("packed_")) for node in working]
    launch.attributes[OPS] = ir.ArrayAttr.get(names)
    launch.attributes[RESULT] = ir.StringAttr.get(str(fusion.root.type))
    if path := module_path_of((fusion.anchor or working[-1]).location):
        launch.attributes[MODULE] = ir.StringAttr.get(path)
    return launch


def describe_view(view: ir.Value, nbytes: Size) -> None:
    view.owner.attributes[EXAMPLE_BYTES] = integer_attribute(min(max(sizes.example(nbytes), 0), 2**63 - 1))


def example_bytes(view: ir.Operation) -> int:
    stated = view.attributes.get(EXAMPLE_BYTES)
    return stated.value if isinstance(stated, ir.IntegerAttr) else 0


def provenance_of(operation: ir.Operation) -> Provenance:
    names = operation.attributes.get(OPS)
    return Provenance(
        source=str(position_of(operation.location) or ""),
        module=_text(operation.attributes.get(MODULE)) or module_path_of(operation.location),
        ops=tuple(map(_text, names)) if isinstance(names, ir.ArrayAttr) else (),
        result=_text(operation.attributes.get(RESULT)),
        reason=reason_of(operation) or "",
    )


def _text(attribute: Any) -> str:
    return attribute.value_bytes.decode(errors="replace") if isinstance(attribute, ir.StringAttr) else ""
