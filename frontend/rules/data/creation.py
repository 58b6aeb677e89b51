"""Rules for ops that make a tensor, or replace all of one."""

from __future__ import annotations

from typing import Any

from devir.dialect.builders.array import Array, Operand
from devir.dialect.symbolic.sizes import Size
from devir.frontend.rules.registry import Call, is_number, rule
from devir.runtime.dtypes import DType


@rule("zeros", "new_zeros", "empty", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def zeros(call: Call, *_: Any) -> Array:
    return call.filled(call.shape, 0)


@rule("ones", "new_ones")
def ones(call: Call, *_: Any) -> Array:
    return call.filled(call.shape, 1)


@rule("full.default", "new_full", "scalar_tensor")
def full(call: Call, *arguments: Any) -> Array:
    return call.filled(call.shape, arguments[-1])


@rule("zeros_like", "empty_like", "zero")
def zeros_like(call: Call, x: Array) -> Array:
    return call.filled(x.shape, 0)


@rule("ones_like")
def ones_like(call: Call, x: Array) -> Array:
    return call.filled(x.shape, 1)


@rule("full_like", "fill")
def full_like(call: Call, x: Array, value: Operand) -> Array:
    return call.filled(x.shape, value)


@rule("copy")
def copy(call: Call, x: Array, source: Array) -> Array:
    return call.filled(x.shape, source)


@rule("arange.default")
def arange_to(call: Call, end: Operand) -> Array:
    return call.builder.iota(call.shape, 0, call.dtype)


@rule("arange.start", "arange.start_step")
def arange(call: Call, start: Operand, end: Operand, step: Operand = 1) -> Array:
    wide = DType.float64 if call.dtype.is_float else DType.int64
    steps = call.builder.iota(call.shape, 0, wide)
    first, stride = (
        x.cast(wide) if isinstance(x, Array) else call.builder.full((), x, wide) for x in (start, step)
    )
    steps = steps if is_number(step, 1) else steps * stride
    return (steps if is_number(start, 0) else steps + first).cast(call.dtype)


@rule("linspace")
def linspace(call: Call, start: Operand, end: Operand, steps: int) -> Any:
    """For integers eager rounds the ends first, which its decomposition does not."""
    if not call.dtype.is_integer:
        return NotImplemented
    first, last = (call.converted(each).cast(DType.float64) for each in (start, end))
    at, step = call.builder.iota([steps]), (last - first) / max(steps - 1, 1)
    is_early = at < max(steps // 2, 1)
    return call.builder.where(is_early, first + step * at, last - step * (steps - 1 - at)).cast(call.dtype)


def _above_diagonal(call: Call) -> Array:
    rows, columns = (call.builder.iota(call.shape[-2:], dim) for dim in (0, 1))
    return columns - rows


@rule("eye")
def eye(call: Call, *_: Any) -> Array:
    return _above_diagonal(call).eq(0).cast(call.dtype)


@rule("tril")
def tril(call: Call, x: Array, diagonal: Size) -> Array:
    return call.builder.where(_above_diagonal(call) <= diagonal, x, call.converted(0))


@rule("triu")
def triu(call: Call, x: Array, diagonal: Size) -> Array:
    return call.builder.where(_above_diagonal(call) >= diagonal, x, call.converted(0))
