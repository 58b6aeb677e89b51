"""Keeps export from assuming more of the sizes than the model needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy

from devir.frontend.origins import library_calls
from devir.frontend.torch_internals import LAYOUT_FUNCTIONS, RESHAPE_FUNCTIONS, intercepting_guards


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
        functions = library_calls()
        is_in_reshape = any(name.startswith(RESHAPE_FUNCTIONS) for name in functions)
        takes = (
            any(name.startswith(LAYOUT_FUNCTIONS) for name in functions)
            or (is_in_reshape and not isinstance(condition, sympy.Eq))
            or ("_check_with" not in functions and _excludes_small_sizes(condition))
        )
        if takes:
            self.of_layouts.append(condition)
        return takes


def _excludes_small_sizes(condition: Any) -> bool:
    """Ops take short cuts for sizes of 0 and 1. Their general way is right for those too."""
    if not condition.is_Relational:
        return False
    relation = condition.reversed if condition.lhs.is_number else condition
    return (relation.rel_op, relation.rhs) in (("!=", 0), ("!=", 1), (">", 1), (">=", 2))


def _is_polynomial(condition: Any) -> bool:
    return all(side.is_polynomial() for relation in condition.atoms(sympy.Rel) for side in relation.args)
