"""Writes ops.md and passes.md from the declarations. Run it with `make docs`."""

import dataclasses
import inspect
import itertools
import sys
from pathlib import Path

from devir.dialect.definition.codec import CODECS
from devir.dialect.definition.op import OPS, Op, fields_of
from devir.dialect.definition.structural import STRUCTURAL_OPS
from devir.dialect.ops.pointwise.base import Pointwise
from devir.lowering.framework.options import options_of, shown_default
from devir.lowering.framework.passes import all_passes

NOTICE = "<!-- Written by docs/generate.py from the declarations; run `make docs`. -->"
KINDS = {"b": "bool", "i": "integer", "f": "float"}


def table(head: list[str], rows: list[list[str]]) -> str:
    def cell(text: str) -> str:
        return " ".join(text.split()).replace("|", "\\|")

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [head, ["---"] * len(head), *rows])


def attributes(op: type[Op]) -> str:
    shown = []
    for field in fields_of(op):
        if field.name not in ("shape", "dtype"):
            syntax = "a size" if field.type == "Size" else CODECS[str(field.type)].syntax
            default = "" if field.default is dataclasses.MISSING else f" (default {shown_default(field)})"
            shown.append(f"`{field.name}`: {syntax.replace('dense<...>', '`dense<...>`')}{default}")
    return "; ".join(shown)


def operands(op: type[Op]) -> str:
    parts = [f"{op.arity} or {op.arity + 1}" if op.optional_input else str(op.arity)]
    if issubclass(op, Pointwise) and op.kinds != Pointwise.kinds:
        parts.append(f"({' or '.join(KINDS[kind] for kind in op.kinds)})")
    if any(field.name == "shape" for field in fields_of(op)) and op.name != "weight":
        parts.append("+ sizes")
    return " ".join(parts)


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
        rows = [[f"`devir.{op.name}`", operands(op), attributes(op), op.__doc__] for op in family]
        title = module.rpartition(".")[2].replace("_", " ").capitalize()
        parts += [f"## {title}", inspect.getdoc(sys.modules[module]), table(head, rows)]
    rows = [
        [
            f"`{name}`",
            ", ".join(map(str, op.operand_groups())),
            "; ".join(f"`{field.name}`: {CODECS[str(field.type)].syntax}" for field in op.attribute_fields()),
            op.__doc__,
        ]
        for name, op in STRUCTURAL_OPS.items()
        if not op.internal
    ]
    return "\n\n".join([*parts, "## Sizes and checks", table(head, rows)]) + "\n"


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


PAGES = {"ops.md": ops_page, "passes.md": passes_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (Path(__file__).parent / file).write_text(page(), "utf-8")
