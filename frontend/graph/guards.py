"""Keeps export from assuming more of the sizes than the model needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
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

    def of_layouts_of(self, values: Iterable[Any]) -> list[Any]:
        """Those of layouts that are about the sizes of the tensors among `values`."""
        sizes = (size for each in filter(torch.is_tensor, values) for size in (*each.shape, *each.stride()))
        nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
        return [
            condition
            for condition in self.of_layouts
            if any(node.expr.free_symbols & node.shape_env.replace(condition).free_symbols for node in nodes)
        ]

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
