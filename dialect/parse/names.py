"""Recovers the names that arguments have in the text. MLIR forgets `%x`, but a location leads back to it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from devir.dialect.diagnostics import position_of
from devir.dialect.function.signature import Signature
from devir.dialect.function.state import check_shared, states_of
from devir.dialect.mlir import func
from devir.dialect.module import Module, is_private

_NAME = re.compile(rb"%(?!arg\d+(?![\w$.-]))([A-Za-z_][\w$.-]*)")


def name_arguments(module: Module) -> None:
    """Name the arguments of each entry. One that has a `devir.name` keeps it."""
    with module.editing():
        for function in module.entries():
            _name(module, function, range(len(function.arguments)))


def name_shared_state(module: Module) -> None:
    """Entries share the state whose names agree, so where several have state, its names matter."""
    with module.editing():
        stateful = [
            function for function in module.functions() if not is_private(function) and states_of(function)
        ]
        for function in stateful if len(stateful) > 1 else ():
            _name(module, function, states_of(function))
        check_shared(stateful)


def _name(module: Module, function: func.FuncOp, positions: Iterable[int]) -> None:
    lines = {file: text.encode().split(b"\n") for file, text in module.sources.items()}
    names: dict[int, str] = {}
    for position in positions:
        where = position_of(function.arguments[position].location)
        if where and 0 < where.line <= len(lines.get(where.file, [])):
            written = _NAME.match(lines[where.file][where.line - 1], where.column - 1)
            names |= {position: written[1].decode()} if written else {}
    if names:
        Signature.offer_names(function, names)
