"""Keeps export from assuming more of the sizes than the model needs."""

from __future__ import annotations

import contextlib
import dis
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import sympy
import torch

from devir.frontend.origins import library_calls
from devir.frontend.torch_internals import (
    LAYOUT_FUNCTIONS,
    RESHAPE_FUNCTIONS,
    SHORT_CUT_FUNCTIONS,
    intercepting_guards,
)


def _conversion(plain: Callable[..., Any], symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        is_size = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
        return symbolic(args[0]) if is_size else plain(*args, **kwargs)

    return convert


_CONVERSIONS = {"int": _conversion(int, torch.sym_int), "float": _conversion(float, torch.sym_float)}


@dataclass
class Guards:
    """The conditions on sizes that export has not been told of."""

    needed: list[Any] = field(default_factory=list)
    # They decide only the strides of tensors, which matter only where they decide between view and copy.
    of_layouts: list[Any] = field(default_factory=list)

    @contextlib.contextmanager
    def collecting(self, shape_env: Any, is_in_op: Callable[[], bool]) -> Iterator[None]:
        with intercepting_guards(shape_env, lambda condition: is_in_op() and self._takes(condition)):
            yield
        # Export would refuse a `Dim` for which it cannot prove these. The program checks them itself.
        self.needed += [guard.expr for guard in shape_env.guards if not _is_polynomial(guard.expr)]
        shape_env.guards[:] = [guard for guard in shape_env.guards if _is_polynomial(guard.expr)]

    def _takes(self, condition: Any) -> bool:
        takes = decides_layout(condition) or (
            _excludes_small_sizes(condition) and "_check_with" not in library_calls()
        )
        if takes:
            self.of_layouts.append(condition)
        return takes


def decides_layout(condition: Any) -> bool:
    """Whether PyTorch is asking it only to work out strides, or to take a short cut.

    A reshape's equalities decide sizes too.
    """
    asking: tuple[str, ...] = (
        LAYOUT_FUNCTIONS if isinstance(condition, sympy.Eq) else LAYOUT_FUNCTIONS + RESHAPE_FUNCTIONS
    )
    asking += SHORT_CUT_FUNCTIONS if _excludes_small_sizes(condition) else ()
    return any(name.startswith(asking) for name in library_calls())


def _excludes_small_sizes(condition: Any) -> bool:
    """Ops take short cuts for sizes of 0 and 1. Their general way is right for those too."""
    if not condition.is_Relational:
        return False
    relation = condition.reversed if condition.lhs.is_number else condition
    return (relation.rel_op, relation.rhs) in (("!=", 0), ("!=", 1), (">", 1), (">=", 2))


def _is_polynomial(condition: Any) -> bool:
    return all(side.is_polynomial() for relation in condition.atoms(sympy.Rel) for side in relation.args)


@contextlib.contextmanager
def converting_symbolically(functions: Iterable[FunctionType]) -> Iterator[None]:
    """`int(0.7 * n)` and `math.sqrt(n)` are plain numbers, which fixes `n`. Here they stay symbols."""
    originals = {function: function.__code__ for function in functions}
    sqrt = math.sqrt
    try:
        math.sqrt = _conversion(sqrt, lambda number: number**0.5) if originals else sqrt
        for function, code in originals.items():
            function.__globals__.update({f"<{name}>": convert for name, convert in _CONVERSIONS.items()})
            function.__code__ = _renamed(code, _CONVERSIONS.keys() - function.__globals__.keys())
        yield
    finally:
        math.sqrt = sqrt
        for function, code in originals.items():
            function.__code__ = code
            for name in _CONVERSIONS:
                function.__globals__.pop(f"<{name}>", None)


def _renamed(code: CodeType, names: set[str]) -> CodeType:
    """The code with `<int>` for `int`, provided that it only calls that, and so cannot tell."""
    uses = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    called = names - {
        each.argval for each in uses if each.opname != "LOAD_GLOBAL" or "NULL" not in each.argrepr
    }
    return code.replace(
        co_names=tuple(f"<{name}>" if name in called else name for name in code.co_names),
        co_consts=tuple(
            _renamed(each, names) if isinstance(each, CodeType) else each for each in code.co_consts
        ),
    )
