"""Recovers the names that a function's arguments have in the text."""

from __future__ import annotations

import re

from devir.dialect.diagnostics import position_of
from devir.dialect.function.signature import Signature
from devir.dialect.module import Module

_NAME = re.compile(rb"%(?!arg\d+(?![\w$.-]))([A-Za-z_][\w$.-]*)")


def name_arguments(module: Module) -> None:
    """MLIR forgets that an argument was written `%x`, but its location leads back to that name.

    An argument keeps a `devir.name` that it already has.
    """
    lines = {file: text.encode().split(b"\n") for file, text in module.sources.items()}
    with module.editing():
        for function in module.functions():
            names = {}
            for position, argument in enumerate(function.arguments):
                where = position_of(argument.location)
                is_in_text = where and 0 < where.line <= len(lines.get(where.file, []))
                if (
                    where
                    and is_in_text
                    and (name := _NAME.match(lines[where.file][where.line - 1], where.column - 1))
                ):
                    names[position] = name[1].decode()
            if names and str(function.attributes.get("sym_visibility", '"public"')) == '"public"':
                Signature.offer_names(function, names)
