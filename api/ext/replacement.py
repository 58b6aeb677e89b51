"""Checks what a plugin gives in place of an op, since kernels would read past the end of a smaller value."""

from __future__ import annotations

import contextlib
from typing import Any

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.op import Constraints
from devir.dialect.diagnostics import Invalid
from devir.dialect.types import TensorType


def with_shape_of(wanted: TensorType, new: Any, builder: OpBuilder, maker: str) -> Array:
    """`new`, after a check in each call of the sizes that are not certain to be those of `wanted`."""
    need = Constraints()
    with contextlib.suppress(Invalid):
        if isinstance(new, Array) and new.rank == wanted.rank:
            for size, other in zip(new.shape, wanted.shape, strict=True):
                need.same(size, other, f"the sizes that {maker} gives and replaces")
            for requirement in need.pending:
                builder.require(requirement)
            pairs = zip(new.shape, wanted.shape, strict=True)
            is_stated_alike = all(isinstance(size, int) == isinstance(other, int) for size, other in pairs)
            return new if is_stated_alike else new.reshape(wanted.shape)
    raise builder.error(f"{maker} gives {new!r} in place of a {wanted}; keep the shape")
