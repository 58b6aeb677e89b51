"""Writes the reference pages from the declarations. Run it with `make docs`."""

import dataclasses
import inspect
import itertools
import re
import sys
from pathlib import Path

from devir.dialect.definition.codec import CODECS
from devir.dialect.definition.op import OPS, Op, fields_of
from devir.dialect.definition.structural import STRUCTURAL_OPS, OperandGroup, StructuralOp
from devir.dialect.host.ops import HostOp
from devir.dialect.ops.pointwise.base import Pointwise
from devir.lowering.framework.options import options_of, shown_default
from devir.lowering.framework.passes import all_passes

NOTICE = "<!-- Written by docs/generate.py from the declarations; run `make docs`. -->"
KINDS = {"b": "bool", "i": "integer", "f": "float"}


def table(head: list[str], rows: list[list[str]]) -> str:
    def cell(text: str) -> str:
        return " ".join(text.split()).replace("|", "\\|")

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [head, ["---"] * len(head), *rows])


def syntax(field: dataclasses.Field) -> str:
    kind = "a size" if field.type == "Size" else CODECS[str(field.type)].syntax
    default = "" if field.default is dataclasses.MISSING else f" (default {shown_default(field) or 'none'})"
    return kind.replace("dense<...>", "`dense<...>`") + default


def attributes(op: type[Op]) -> str:
    fields = (field for field in fields_of(op) if field.name not in ("shape", "dtype"))
    return "; ".join(f"`{field.name}`: {syntax(field)}" for field in fields)


def operands(op: type[Op]) -> str:
    parts = [f"{op.arity} or {op.arity + 1}" if op.optional_input else str(op.arity)]
    if issubclass(op, Pointwise) and op.kinds != Pointwise.kinds:
        parts.append(f"({' or '.join(KINDS[kind] for kind in op.kinds)})")
    if any(field.name == "shape" for field in fields_of(op)) and op.name != "weight":
        parts.append("+ sizes")
    return " ".join(parts)


def summary(op: type) -> str:
    """Its first sentence."""
    return re.split(r"(?<=\.)\s", inspect.getdoc(op), maxsplit=1)[0]


def details(ops: dict[str, type]) -> list[str]:
    """What the docs say after their first sentences, which is too long for a table."""
    rests = {name: inspect.getdoc(op).removeprefix(summary(op)).strip() for name, op in ops.items()}
    items = [f"- `{name}`: {' '.join(rest.split())}" for name, rest in rests.items() if rest]
    return ["\n".join(items)] if items else []


def structural_table(ops: dict[str, type[StructuralOp]]) -> list[str]:
    def operand(group: OperandGroup) -> str:
        effect = {"Read": ", read", "Written": ", written"}.get(group.role, "")
        return f"`{group.name}`: {group}{effect}"

    rows = [
        [
            f"`{name}`",
            "; ".join(map(operand, op.operand_groups())),
            "; ".join(f"`{field.name}`: {syntax(field)}" for field in op.attribute_fields()),
            summary(op),
        ]
        for name, op in ops.items()
    ]
    return [table(["op", "operands", "attributes", "meaning"], rows), *details(ops)]


def ops_page() -> str:
    parts = [
        "# Ops",
        NOTICE,
        'Every op is written in the generic form: `"devir.sum"(%x) {dims = [1]} : (tensor<2x3xf32>) -> '
        "tensor<2xf32>`. Dimensions count from 0 and are never negative. [The dialect](dialect.md) "
        "describes the types. Ops that only lowering makes may change between releases, and are left out.",
        '"+ sizes" means one `index` operand, after the inputs, for each `?` in the result type. An '
        'attribute that is "a size" is an integer, or is left out and given as an `index` operand, in the '
        "order listed.",
    ]
    head = ["op", "inputs", "attributes", "meaning"]
    public = sorted((op for op in OPS.values() if not op.internal), key=lambda op: op.__module__)
    for module, family in itertools.groupby(public, lambda op: op.__module__):
        ops = {op.full_name: op for op in family}
        rows = [[f"`{name}`", operands(op), attributes(op), summary(op)] for name, op in ops.items()]
        title = module.rpartition(".")[2].replace("_", " ").capitalize()
        parts += [f"## {title}", inspect.getdoc(sys.modules[module]), table(head, rows), *details(ops)]
    structural = {name: op for name, op in STRUCTURAL_OPS.items() if not op.internal}
    return "\n\n".join([*parts, "## Sizes and checks", *structural_table(structural)]) + "\n"


def host_page() -> str:
    parts = [
        "# The host dialect",
        NOTICE,
        "`--lower-to-host` turns each function into `devir_host` ops, which allocate buffers, copy them and "
        "launch kernels. The [runtime](../reference/runtime.md) executes them as data. "
        "This page is for contributors: "
        "the ops are internal, and may change between releases. They are declared in `dialect/host/ops.py`.",
        'A buffer has the type `memref<?xi8, #devir.device<"cuda:0">>`, which stands for bytes on a device. '
        "The passes that plan memory and order streams go by the buffers that are marked here as "
        'read or written. "..." marks any number of operands, and an op with several such groups has their '
        "lengths in `operandSegmentSizes`.",
        *structural_table({name: op for name, op in STRUCTURAL_OPS.items() if issubclass(op, HostOp)}),
    ]
    return "\n\n".join(parts) + "\n"


def passes_page() -> str:
    parts = [
        "# Passes",
        NOTICE,
        "Each pass is a flag of [`devir-opt`](commands.md). `devir-opt --help` also lists the internal "
        "passes, which may change between releases.",
    ]
    for name, declaration in all_passes().items():
        if declaration.stable:
            parts += [f"## `--{name}`", inspect.getdoc(declaration)]
            rows = [
                [f"`{key}`", shown_default(field) or "unset"]
                for key, field in options_of(declaration).items()
            ]
            parts += [table(["option", "default"], rows)] if rows else []
    return "\n\n".join(parts) + "\n"


PAGES = {
    "reference/ops.md": ops_page,
    "reference/passes.md": passes_page,
    "internals/host-dialect.md": host_page,
}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (Path(__file__).parent / file).write_text(page(), "utf-8")
