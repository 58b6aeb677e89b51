"""How an op is declared.

An op is a frozen dataclass with a doc, a type rule and a NumPy meaning. Its verifier, MLIR form and
reference page all follow from that class. Fields become attributes, with these exceptions:

- `dtype` and `shape` are read from the result type, with an `index` operand for each `?` in `shape`.
- A field of type `Size` that is not a constant is an `index` operand instead.

Such operands follow the inputs, in the order of the fields.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

from devir.dialect.constants import Data
from devir.dialect.diagnostics import Invalid
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import Shape, TensorType, show_shape
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.dialect.builders.array import Array

OPS: dict[str, type[Op]] = {}


@dataclasses.dataclass(frozen=True)
class Requirement:
    """A relation between sizes that can be checked only when the program is called."""

    left: Size
    predicate: str  # "eq" or "sle"
    right: Size
    message: str  # with a {} for each side


class Constraints:
    """What a type rule demands of sizes. A demand that is certain to fail raises at once."""

    def __init__(self) -> None:
        self.pending: list[Requirement] = []

    def same(self, a: Size, b: Size, what: str) -> Size:
        """Demand a == b, and return the simpler of the two."""
        if a != b:
            message = what + " must agree, but they are {} and {}"
            if sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a):
                raise Invalid(message.format(a, b))
            self.pending.append(Requirement(a, "eq", b, message))
        return b if isinstance(b, int) else a

    def at_most(self, a: Size, b: Size, message: str) -> None:
        if not sizes.at_most(a, b):
            if sizes.at_most(b + 1, a):
                raise Invalid(message.format(a, b))
            self.pending.append(Requirement(a, "sle", b, message))

    def sizes(self, shape: Iterable[Size]) -> Shape:
        shape = tuple(shape)
        for size in shape:
            self.at_most(0, size, "a size must be at least {}, but it is {}")
        return shape

    def broadcast(self, *shapes: Shape) -> Shape:
        """NumPy's broadcasting, except that only a size known to be 1 stretches: a `?` does not."""
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for dim, size in enumerate(shape, len(result) - len(shape)):
                if result[dim] == 1:
                    result[dim] = size
                elif size not in (1, result[dim]):
                    what = (
                        f"cannot broadcast {' with '.join(map(show_shape, shapes))}: sizes in dimension {dim}"
                    )
                    result[dim] = self.same(result[dim], size, what)
        return tuple(result)


@dataclass_transform(frozen_default=True)
class Op:
    """A pure operation with one tensor result."""

    name: ClassVar[str]
    # With its dialect, which is devir unless the declared name has another.
    full_name: ClassVar[str]
    # The number of inputs. MLIR's Python-defined ops cannot have a variable number of differing types.
    arity: ClassVar[int] = 1
    optional_input: ClassVar[bool] = False
    takes_scalars: ClassVar[bool] = False
    # Made by lowering, and free to change between releases.
    internal: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        if name:
            cls.name, cls.full_name = name.rpartition(".")[2], name if "." in name else f"devir.{name}"
            OPS[cls.full_name] = cls

    # The result's shape and dtype, from a `Constraints` and the inputs' types. The device is ignored.
    infer: ClassVar[Callable[..., TensorType]]
    # The result, from its type and the inputs' values. The interpreter rounds it to that type.
    reference: ClassVar[Callable[..., Data]]

    def admits(self, dtype: DType, inputs: Sequence[TensorType]) -> bool:
        """Whether the result may have `dtype` although `infer` gives another."""
        return False


class Composite(Op):
    """An op that a back end may replace by simpler ones."""

    decompose: ClassVar[Callable[..., Array]]


def fields_of(op: type[Op] | Op) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(op)  # type: ignore[arg-type]


def checked_dim(dim: int, rank: int) -> int:
    if not 0 <= dim < rank:
        choices = f"use one from 0 to {rank - 1}" if rank else "it has none"
        raise Invalid(f"dimension {dim} is out of range for a tensor of rank {rank}; {choices}")
    return dim


def checked_dims(dims: Sequence[int], rank: int) -> None:
    if len({checked_dim(dim, rank) for dim in dims}) != len(dims):
        raise Invalid(f"dimensions {list(dims)} repeat one; name each only once")


def common_dtype(*inputs: TensorType) -> DType:
    if len({tensor.dtype for tensor in inputs}) > 1:
        found = " and ".join(str(tensor.dtype) for tensor in inputs)
        raise Invalid(f"needs inputs of one dtype, but they are {found}; convert them with devir.cast")
    return inputs[0].dtype


def require_float(tensor: TensorType) -> TensorType:
    if not tensor.dtype.is_float:
        raise Invalid(f"needs a floating-point input, but it is {tensor.dtype}; convert it with devir.cast")
    return tensor


def replaced(values: Sequence[Size], position: int, *new: Size) -> Shape:
    return (*values[:position], *new, *values[position + 1 :])
