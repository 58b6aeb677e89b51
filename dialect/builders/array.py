"""A value of the IR that behaves like an array: operators and methods on it add ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from devir.dialect.builders.subscripts import subscript
from devir.dialect.definition.op import OPS, replaced
from devir.dialect.mlir import ir
from devir.dialect.ops import (
    convolution,
    creation,
    indexing,
    linear,
    normalization,
    ordering,
    reductions,
    views,
)
from devir.dialect.ops.attention import Attention
from devir.dialect.ops.pointwise import arithmetic, conditions, conversions
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Expr, Size
from devir.dialect.types import Shape, TensorType
from devir.runtime.device import Device
from devir.runtime.dtypes import DType

if TYPE_CHECKING:
    from devir.dialect.builders.op_builder import OpBuilder

Operand: TypeAlias = "Array | Expr | bool | int | float"
Dims: TypeAlias = int | Sequence[int] | None


def _operator(op: Pointwise, reflected: bool = False) -> Callable[..., Array]:
    def method(self: Array, *others: Operand) -> Array:
        return self.builder.pointwise(op, *((*others, self) if reflected else (self, *others)))

    return method


def _spread(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


class Array:
    """Besides the methods below, every pointwise op is a method: `x.tanh()`, `x.maximum(0)`."""

    __array_ufunc__ = None  # so that NumPy leaves `ndarray + Array` to this class

    def __init__(self, builder: OpBuilder, value: ir.Value, tensor: TensorType) -> None:
        self.builder = builder
        self.value = value
        self.type = tensor

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def device(self) -> Device | None:
        return self.type.device

    def __repr__(self) -> str:
        return f"<{self.type} on {self.device or 'an open device'}>"

    def __bool__(self) -> bool:
        raise self.builder.error("a value is not known until the program runs; choose with `where` instead")

    def __getattr__(self, name: str) -> Callable[..., Array]:
        declaration = OPS.get(f"devir.{name}")
        if declaration is None or not issubclass(declaration, Pointwise):
            raise AttributeError(f"a value has no method '{name}'")
        return lambda *others, **fields: self.builder.pointwise(declaration(**fields), self, *others)

    __add__, __radd__ = _operator(arithmetic.Add()), _operator(arithmetic.Add(), True)
    __sub__, __rsub__ = _operator(arithmetic.Sub()), _operator(arithmetic.Sub(), True)
    __mul__, __rmul__ = _operator(arithmetic.Mul()), _operator(arithmetic.Mul(), True)
    __truediv__, __rtruediv__ = _operator(arithmetic.Div()), _operator(arithmetic.Div(), True)
    __floordiv__, __rfloordiv__ = (
        _operator(arithmetic.FloorDivide()),
        _operator(arithmetic.FloorDivide(), True),
    )
    __mod__, __rmod__ = _operator(arithmetic.Remainder()), _operator(arithmetic.Remainder(), True)
    __pow__, __rpow__ = _operator(arithmetic.Pow()), _operator(arithmetic.Pow(), True)
    __and__ = __rand__ = _operator(arithmetic.BitwiseAnd())
    __or__ = __ror__ = _operator(arithmetic.BitwiseOr())
    __xor__ = __rxor__ = _operator(arithmetic.BitwiseXor())
    __neg__, __abs__ = _operator(arithmetic.Neg()), _operator(arithmetic.Abs())
    __invert__ = _operator(arithmetic.BitwiseNot())
    __lt__, __le__ = _operator(conditions.Lt()), _operator(conditions.Le())
    __gt__, __ge__ = _operator(conditions.Gt()), _operator(conditions.Ge())
    __eq__, __ne__ = _operator(conditions.Eq()), _operator(conditions.Ne())  # type: ignore[assignment]
    __hash__ = object.__hash__

    def axis(self, dim: int) -> int:
        """`dim` counted from the front."""
        if not -self.rank <= dim < self.rank:
            raise self.builder.error(f"dimension {dim} is out of range for {self.type}")
        return dim % self.rank

    def axes(self, dims: Dims) -> tuple[int, ...]:
        dims = range(self.rank) if dims is None else [dims] if isinstance(dims, int) else dims
        return tuple(sorted(map(self.axis, dims)))

    def cast(self, dtype: Any) -> Array:
        dtype = DType.of(dtype)
        return self if dtype is self.dtype else self.builder.emit(conversions.Cast(dtype), self)

    def bitcast(self, dtype: Any) -> Array:
        return self.builder.emit(conversions.Bitcast(DType.of(dtype)), self)

    def to(self, device: Any) -> Array:
        """A copy on `device`."""
        with self.builder.on(device):
            return self.builder.emit(creation.Copy(), self)

    def reshape(self, *shape: Size | Sequence[Size]) -> Array:
        """One size may be -1."""
        wanted = _spread(shape)
        if wanted.count(-1) == 1:
            rest = sizes.floordiv(self.type.numel, -sizes.product(wanted))
            wanted = replaced(wanted, wanted.index(-1), rest)
        return self if wanted == self.shape else self.builder.emit(views.Reshape(wanted), self)

    def unsqueeze(self, dim: int) -> Array:
        if not -self.rank - 1 <= dim <= self.rank:
            raise self.builder.error(f"dimension {dim} is out of range for a new one in {self.type}")
        dim %= self.rank + 1
        return self.reshape(*self.shape[:dim], 1, *self.shape[dim:])

    def broadcast(self, *shape: Size | Sequence[Size]) -> Array:
        wanted = _spread(shape)
        return self if wanted == self.shape else self.builder.emit(views.Broadcast(wanted), self)

    def permute(self, *dims: int | Sequence[int]) -> Array:
        order = tuple(map(self.axis, _spread(dims)))
        return self if order == tuple(range(self.rank)) else self.builder.emit(views.Permute(order), self)

    def transpose(self, a: int, b: int) -> Array:
        order = list(range(self.rank))
        order[self.axis(a)], order[self.axis(b)] = self.axis(b), self.axis(a)
        return self.permute(order)

    @property
    def T(self) -> Array:
        return self.permute(range(self.rank)[::-1])

    def flip(self, dims: Dims = None) -> Array:
        return self.builder.emit(views.Flip(self.axes(dims)), self)

    def narrow(self, dim: int, start: Size, length: Size, step: int = 1) -> Array:
        if (start, length, step) == (0, self.shape[self.axis(dim)], 1):
            return self
        return self.builder.emit(views.Slice(self.axis(dim), start, length, step), self)

    def slice(self, dim: int, start: Size | None, stop: Size | None, step: int = 1) -> Array:
        """`start:stop:step` in dimension `dim`, clamped as in Python."""
        size = self.shape[self.axis(dim)]
        if step < 0:
            start, stop = (None if at is None else -1 - at for at in (start, stop))
            return self.flip(dim).slice(dim, start, stop, -step)
        first = 0 if start is None else _clamped(start, size)
        last = size if stop is None else _clamped(stop, size)
        # A start past the end leaves nothing whether or not it is clamped, and unclamped it is simpler.
        skipped = start if start is not None and sizes.at_most(0, start) else first
        return self.narrow(dim, first, sizes.ceildiv(sizes.maximum(last - skipped, 0), step), step)

    def select(self, dim: int, at: Size) -> Array:
        dim = self.axis(dim)
        return self.narrow(dim, _from_front(at, self.shape[dim]), 1).reshape(replaced(self.shape, dim))

    def pad(self, dim: int, before: Size, after: Size, value: Operand = 0) -> Array:
        """A negative amount cuts elements off."""
        dim = self.axis(dim)
        front, back = sizes.maximum(-before, 0), sizes.maximum(-after, 0)
        if (front, back) != (0, 0):
            padded = self._padded(dim, sizes.maximum(before, 0), sizes.maximum(after, 0), value)
            return padded.narrow(dim, front, self.shape[dim] + before + after)
        return self._padded(dim, before, after, value)

    def _padded(self, dim: int, before: Size, after: Size, value: Operand) -> Array:
        if (before, after) == (0, 0):
            return self
        if isinstance(value, int | float) and value == 0 and math.copysign(1, value) > 0:
            return self.builder.emit(views.Pad(dim, before, after), self)

        def filler(length: Size) -> list[Array]:
            return (
                []
                if length == 0
                else [self.builder.full(replaced(self.shape, dim, length), value, self.dtype)]
            )

        return self.builder.concat([*filler(before), self, *filler(after)], dim)

    def window(self, dim: int, size: int, step: int = 1, dilation: int = 1) -> Array:
        return self.builder.emit(views.Window(self.axis(dim), size, step, dilation), self)

    def convolution(
        self,
        weight: Array,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        rounded: bool = True,
    ) -> Array:
        steps, zeros, gaps = (
            (each,) * (self.rank - 2) if isinstance(each, int) else tuple(each)
            for each in (stride, padding, dilation)
        )
        op = convolution.Convolution(steps, zeros, gaps, groups)
        return self.builder.emit(op, self, weight, dtype=None if rounded else self.dtype.compute)

    def scatter(
        self,
        indices: Sequence[Array],
        updates: Array,
        dim: int = 0,
        wrap: bool = False,
        combine: str = "replace",
    ) -> Array:
        """A copy with `updates` where `gather` would read."""
        flat, index = self._flattened(indices, self.axis(dim), wrap)
        return self.builder.emit(indexing.Scatter(self.axis(dim), combine), flat, index, updates).reshape(
            self.shape
        )

    def scan(self, dim: int, combine: str = "add") -> Array:
        return self.builder.emit(ordering.Scan(self.axis(dim), combine), self)

    def argsort(self, dim: int = -1, descending: bool = False) -> Array:
        return self.builder.emit(ordering.Argsort(self.axis(dim), descending), self)

    def gather(self, *indices: Array, dim: int = 0, wrap: bool = False) -> Array:
        """The indices, broadcast together, select in the dimensions from `dim` on.

        With `wrap`, a negative index counts from the end.
        """
        return self.builder.emit(
            indexing.Gather(self.axis(dim)), *self._flattened(indices, self.axis(dim), wrap)
        )

    def _flattened(self, indices: Sequence[Array], dim: int, wrap: bool) -> tuple[Array, Array]:
        end = self.axis(dim + len(indices) - 1) + 1
        flat = self.reshape(*self.shape[:dim], sizes.product(self.shape[dim:end]), *self.shape[end:])
        return flat, self.flat_index(indices, dim, wrap)

    def flat_index(self, indices: Sequence[Array], dim: int, wrap: bool) -> Array:
        """One index into the dimensions from `dim` on, merged, in place of one index into each."""
        if len(indices) == 1 and not wrap:
            return indices[0]
        flat = None
        for index, size in zip(indices, self.shape[dim:], strict=False):
            checked = self.builder.emit(indexing.CheckedIndex(size, wrap), index)
            flat = checked if flat is None else flat * size + checked
        assert flat is not None
        return flat

    def __getitem__(self, key: Any) -> Array:
        """As in NumPy: integers, slices, None, `...` and integer tensors."""
        return subscript(self, key)

    def __iter__(self) -> Any:
        length = self.shape[self.axis(0)]
        if not isinstance(length, int):
            raise self.builder.error(f"cannot loop over a dimension of the symbolic size {length}")
        return (self[row] for row in range(length))

    def sum(self, dims: Dims = None, keepdim: bool = False) -> Array:
        return self.builder.emit(reductions.Sum(self.axes(dims), keepdim), self)

    def prod(self, dims: Dims = None, keepdim: bool = False) -> Array:
        return self.builder.emit(reductions.Prod(self.axes(dims), keepdim), self)

    def mean(self, dims: Dims = None, keepdim: bool = False) -> Array:
        return self.builder.emit(reductions.Mean(self.axes(dims), keepdim), self)

    def amax(self, dims: Dims = None, keepdim: bool = False, allow_empty: bool = False) -> Array:
        return self.builder.emit(reductions.Amax(self.axes(dims), keepdim, allow_empty), self)

    def amin(self, dims: Dims = None, keepdim: bool = False, allow_empty: bool = False) -> Array:
        return self.builder.emit(reductions.Amin(self.axes(dims), keepdim, allow_empty), self)

    def softmax(self, dim: int = -1) -> Array:
        return self.builder.emit(normalization.Softmax(self.axis(dim)), self)

    def layer_norm(self, dims: Dims = -1, eps: float = 1e-5) -> Array:
        return self.builder.emit(normalization.LayerNorm(self.axes(dims), eps), self)

    def matmul(self, other: Array, rounded: bool = True) -> Array:
        """Unless `rounded`, the result has the compute type."""
        if not isinstance(other, Array):
            raise self.builder.error(
                f"a {type(other).__name__} is not a tensor of this builder; make it a constant"
            )
        if other.rank == 1:
            result = self.matmul(other.unsqueeze(1), rounded)
            return result.reshape(result.shape[:-1])
        if self.rank == 1:
            result = self.unsqueeze(0).matmul(other, rounded)
            return result.reshape(replaced(result.shape, result.rank - 2))
        return self.builder.emit(linear.Matmul(), self, other, dtype=None if rounded else self.dtype.compute)

    __matmul__ = matmul

    def attention(
        self, k: Array, v: Array, mask: Array | None = None, scale: float | None = None, causal: bool = False
    ) -> Array:
        if scale is None:
            depth = self.shape[self.axis(-1)]
            if not isinstance(depth, int):
                return (
                    (self * self.builder.full((), depth, self.dtype.compute).rsqrt())
                    .cast(self.dtype)
                    .attention(k, v, mask, 1.0, causal)
                )
            scale = 1 / math.sqrt(max(depth, 1))
        return self.builder.emit(Attention(scale, causal), self, k, v, *([] if mask is None else [mask]))


def _from_front(at: Size, size: Size) -> Size:
    # The factor is 1 if `at` is negative and 0 if not, and folds away where the sign is known.
    return at + size * sizes.minimum(sizes.maximum(-at, 0), 1)


def _clamped(at: Size, size: Size) -> Size:
    if isinstance(at, int) and at >= 2**62:  # PyTorch's way to say "to the end"
        return size
    position = sizes.maximum(_from_front(at, size), 0)
    return position if sizes.at_most(at, -1) else sizes.minimum(position, size)
