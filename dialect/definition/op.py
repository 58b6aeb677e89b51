"""How an op is declared.

An op is a frozen dataclass with a doc, a type rule and a NumPy meaning. Its verifier, MLIR form and
reference page all follow from that class, which also tells the passes what the op reads, what it costs and
how a kernel computes it. Fields become attributes, with these exceptions:

- `dtype` and `shape` are read from the result type, with an `index` operand for each `?` in `shape`.
- A field of type `Size` that is not a constant is an `index` operand instead.

Such operands follow the inputs, in the order of the fields.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, dataclass_transform

from devir.dialect.constants import Data
from devir.dialect.definition.access import (
    Access,
    Index,
    Input,
    broadcast_index,
)
from devir.dialect.diagnostics import Invalid
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import Shape, TensorType, show_shape
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.dialect.builders.array import Array

OPS: dict[str, type[Op]] = {}

# A value inside a kernel, as `devir.lowering.codegen.value.Value` implements it: it has Python's operators,
# `dtype`, `where`, and `call` for the functions of MLIR's math dialect.
Element = Any
# What a step costs that cannot share a vector with the next, in operations.
SERIAL_COST = 16


class Role(enum.Enum):
    """What an op is to a kernel."""

    # It needs none, since its result is a buffer that the host provides.
    BUFFER = enum.auto()
    # It only moves elements or makes them up, so each kernel that reads it may do that for itself.
    INDEXING = enum.auto()
    # Any kernel can compute any one of its elements.
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    # It brings loops of its own, like a matmul, and so needs a kernel in the back end's table.
    ANCHOR = enum.auto()


class Point(Protocol):
    """The element of an op's result that a kernel is computing."""

    access: Access
    reads: Sequence[Access]
    inputs: Sequence[TensorType]
    dtype: DType

    def integer(self, size: Size) -> Element: ...

    def scalar(self) -> Element:
        """The op's scalar input, in the result's dtype."""

    def fail(self, failed: Element, message: str) -> None:
        """Make the call raise `message` where `failed` holds."""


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
    role: ClassVar[Role] = Role.ANCHOR
    # Of an element, roughly, in vector instructions. It steers recomputation and the split between threads.
    cost: ClassVar[int] = 1
    # Whether the inputs after the first hold positions in it.
    takes_positions: ClassVar[bool] = False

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

    def can_fail(self, result: TensorType) -> bool:
        """Whether some data makes the call raise."""
        return False

    def operations(self, result: TensorType, *inputs: TensorType) -> int:
        """Its arithmetic, for types with static shapes."""
        return max(sizes.example(tensor.numel) for tensor in (result, *inputs)) * self.cost

    def traffic(self, result: TensorType, *inputs: TensorType) -> int:
        """The bytes that it reads and writes, for types with static shapes."""
        return sum(sizes.example(tensor.nbytes) for tensor in (result, *inputs))

    def permuted(
        self, order: Sequence[int], result: TensorType, x: TensorType
    ) -> tuple[Op, list[int]] | None:
        """For inputs that are permutes by `order`: the op to apply before those, and the permute after it."""
        return None

    # The rest is for ops that kernels compute element by element. A reduction has only `reads`.

    # From an index of the result and each tensor `Input`, the accesses in the order to compute them in.
    reads: ClassVar[Callable[..., list[Access]]]
    # One element, from its `Point` and the values of `reads`.
    compute: ClassVar[Callable[..., Element]]

    def is_one_to_one(self, result: TensorType, x: TensorType) -> bool:
        """Whether each element of the input `x` goes into exactly one element of the result."""
        return False

    # If so, the index of that element, from the index in `x` and the types of the result and of `x`.
    target: ClassVar[Callable[..., Index]]

    def coordinates_used(self, index: Index) -> list[Size]:
        """Those on whose values the element depends, other than through `reads`."""
        return []


class Elementwise(Op):
    """Each element comes from the elements at the same place in the inputs, which broadcast."""

    role = Role.ELEMENTWISE

    def reads(self, index: Index, *inputs: Input) -> list[Access]:
        return [x.at(broadcast_index(index, x.type.shape)) for x in inputs]

    def is_one_to_one(self, result: TensorType, x: TensorType) -> bool:
        return (1,) * (result.rank - x.rank) + x.shape == result.shape

    def target(self, index: Index, result: TensorType, x: TensorType) -> Index:
        return (0,) * (result.rank - x.rank) + index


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
