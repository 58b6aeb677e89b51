"""How an import rule is declared.

A rule takes a `Call` and then the op's arguments in the order of its schema, with defaults filled in,
tensors as arrays and symbolic integers as sizes. ATen's arguments that only describe the result, such as
`dtype` and `device`, are left out. A rule may return NotImplemented to leave a call to PyTorch's
decompositions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from devir.dialect.builders.array import Array, Operand
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import Shape
from devir.frontend.torch_internals import OpOverload, name_of, schema_of
from devir.runtime.dtypes import DType
from devir.runtime.errors import Error

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
RANDOM = "draws random numbers, which cannot be compiled; call model.eval(), or pass them as an input"

_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


class Unsupported(Error):
    """A call that cannot be compiled. The message continues a sentence that begins with the op's name."""


@dataclass(frozen=True)
class Call:
    builder: OpBuilder
    result: Any  # the type that export recorded, or a list of them
    examples: Sequence[Any]  # the arguments as export saw them
    require: Callable[[Size, str], None]  # adds a run-time check that a condition, 0 or 1, holds

    @property
    def dtype(self) -> DType:
        return (self.result[0] if isinstance(self.result, Sequence) else self.result).dtype

    @property
    def shape(self) -> Shape:
        return self.result.shape

    def converted(self, x: Operand) -> Array:
        """A tensor or a number, as a tensor of the result's dtype."""
        return x.cast(self.dtype) if isinstance(x, Array) else self.builder.full((), x, self.dtype)

    def widened(self, x: Operand) -> Array:
        """`x` in the result's dtype, and then in the type that is computed in."""
        return self.converted(x).cast(self.dtype.compute)

    def filled(self, shape: Sequence[Size], value: Operand) -> Array:
        """A tensor of the result's dtype, from a number or a rank-0 tensor."""
        if isinstance(value, Array):
            return value.cast(self.dtype).broadcast(shape)
        return self.builder.full(shape, value, self.dtype)


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Declare the rule of ATen ops: "add.Tensor" is one overload, and "add" all that have no other rule.

    An op of another library is "library::name".
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def find(op: OpOverload) -> Callable[..., Any] | None:
    if op.namespace != "aten":
        return RULES.get(f"{op.namespace}::{name_of(op)}")
    return RULES.get(f"{name_of(op)}.{schema_of(op).overload_name or 'default'}") or RULES.get(name_of(op))


def paired(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each argument of the op's schema, with what the call gives it or else its default."""
    return [
        (argument, args[at] if at < len(args) else kwargs.get(argument.name, argument.default_value))
        for at, argument in enumerate(schema_of(op).arguments)
    ]


def bound(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments as a rule takes them."""
    options = _OPTIONS if op.namespace in ("aten", "prims") else ()
    return [given for argument, given in paired(op, args, kwargs) if argument.name not in options]


def is_number(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def reduced_dims(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """ATen's convention: no dimensions means all, and a rank-0 tensor has a dimension 0 of no effect."""
    return x.axes(dims if x.rank and (isinstance(dims, int) or dims) else None)
