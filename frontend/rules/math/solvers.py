"""Rules for factorizing and solving small matrices. The elimination is unrolled, a column to a step."""

from __future__ import annotations

import math
from typing import Any

from devir.dialect.builders.array import Array
from devir.dialect.ops.pointwise.conditions import Checked
from devir.dialect.symbolic.sizes import Size
from devir.frontend.rules.data.indexing import along
from devir.frontend.rules.registry import Call, Unsupported, rule
from devir.runtime.dtypes import DType

MAX_SIDE = 32


def _side(*extents: Size) -> int:
    known = [extent for extent in extents if isinstance(extent, int)]
    if len(known) < len(extents) or min(known) > MAX_SIDE:
        raise Unsupported(f"is supported only for matrices of a static size of at most {MAX_SIDE}")
    return min(known)


def _places(a: Array) -> tuple[Array, Array]:
    return a.builder.iota([a.shape[-2], 1]), a.builder.iota([a.shape[-1]])


def _identity(a: Array) -> Array:
    rows, columns = _places(a)
    return rows.eq(columns).cast(a.dtype).broadcast(a.shape)


def _diagonal(a: Array) -> Array:
    steps = a.builder.iota([_side(*a.shape[-2:])])
    return a.gather(steps, steps, dim=-2)


def _first(failed: Array) -> Array:
    """LAPACK's status: the first step that failed, counted from 1, or else 0."""
    count = failed.shape[-1]
    step = failed.builder.where(failed, failed.builder.iota([count]), count).amin(-1, allow_empty=True)
    return failed.builder.where(step < count, step + 1, 0).cast(DType.int32)


def _eliminated(a: Array) -> tuple[Array, Array, Array]:
    """L and U in one matrix, the row of `a` that each of its rows came from, and the rows swapped in turn."""
    builder, (rows, columns), steps = a.builder, _places(a), _side(*a.shape[-2:])
    order, swaps = rows.broadcast(*a.shape[:-1], 1), builder.full((*a.shape[:-2], 1, steps), 0)
    for step in range(steps):
        size = builder.where(rows >= step, abs(a.narrow(-1, step, 1)), -1)
        is_largest = size.eq(size.amax(-2, keepdim=True)) | (size.ne(size) & (rows >= step))
        best = builder.where(is_largest, rows, a.shape[-2]).amin(-2, keepdim=True)
        source = builder.where(rows.eq(step), best, builder.where(rows.eq(best), step, rows))
        a, order = (_rows_of(each, source) for each in (a, order))
        swaps = builder.where(builder.iota([steps]).eq(step), best, swaps)
        row = a.narrow(-2, step, 1)
        pivot = row.narrow(-1, step, 1)
        factors = a.narrow(-1, step, 1) / builder.where(pivot.eq(0), 1, pivot)
        rest = builder.where(columns.eq(step), factors, a - factors * row)
        a = builder.where((rows > step) & (columns >= step), rest, a)
    return a, order, swaps.select(-2, 0)


def _rows_of(a: Array, source: Array) -> Array:
    """`source` is a column of row numbers."""
    return a.gather(*along(-2, source.broadcast(a.shape))) if a.type.numel != 0 else a


def _substituted(a: Array, b: Array, upper: bool, unit: bool = False) -> Array:
    """The x with `a @ x = b`, where only one triangle of `a` is read."""
    rows, steps = _places(a)[0], range(_side(a.shape[-1]))
    for step in reversed(steps) if upper else steps:
        column, known = a.narrow(-1, step, 1), b.narrow(-2, step, 1)
        known = known if unit else known / column.narrow(-2, step, 1)
        rest = a.builder.where(rows < step if upper else rows > step, b - column * known, b)
        b = a.builder.where(rows.eq(step), known, rest)
    return b


def _solved(a: Array, b: Array) -> tuple[Array, Array]:
    """The x with `a @ x = b`, and the status."""
    factors, order, _ = _eliminated(a.cast(DType.float64))
    x = _substituted(factors, _rows_of(b.cast(DType.float64), order), upper=False, unit=True)
    return _substituted(factors, x, upper=True).cast(a.dtype), _first(_diagonal(factors).eq(0))


def _checked(x: Array, status: Array, message: str, checks: bool = True) -> Array:
    holds = status.eq(0).reshape(status.shape + (1,) * 2)
    return x.builder.emit(Checked(message), x, holds) if checks else x


_SINGULAR = "the matrix is singular"


@rule("linalg_inv_ex")
def inverse_with_status(call: Call, a: Array, checks: bool) -> list[Array]:
    x, status = _solved(a, _identity(a))
    return [_checked(x, status, _SINGULAR, checks), status]


@rule("linalg_inv", "inverse")
def inverse(call: Call, a: Array) -> Array:
    return inverse_with_status(call, a, True)[0]


@rule("linalg_solve_ex")
def solve_with_status(call: Call, a: Array, b: Array, left: bool, checks: bool) -> list[Array]:
    shape = (call.result[0] if isinstance(call.result, tuple | list) else call.result).shape
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    b = b.broadcast(shape).unsqueeze(-1) if is_vector else b.broadcast(shape)
    x, status = _solved(a, b) if left else _solved(a.transpose(-1, -2), b.transpose(-1, -2))
    x = _checked(x if left else x.transpose(-1, -2), status, _SINGULAR, checks)
    return [x.reshape(shape), status]


@rule("linalg_solve")
def solve(call: Call, a: Array, b: Array, left: bool) -> Array:
    return solve_with_status(call, a, b, left, True)[0]


@rule("linalg_solve_triangular")
def solve_triangular(call: Call, a: Array, b: Array, upper: bool, left: bool, unit: bool) -> Array:
    a, b = a.cast(DType.float64), b.broadcast(call.shape).cast(DType.float64)
    if left:
        return _substituted(a, b, upper, unit).cast(call.dtype)
    x = _substituted(a.transpose(-1, -2), b.transpose(-1, -2), not upper, unit)
    return x.transpose(-1, -2).cast(call.dtype)


@rule("linalg_lu_factor_ex")
def lu_with_status(call: Call, a: Array, pivots: bool, checks: bool = True) -> list[Array]:
    if not pivots:
        raise Unsupported("is supported only with pivot=True")
    factors, _, swaps = _eliminated(a.cast(DType.float64))
    status = _first(_diagonal(factors).eq(0))
    factors = _checked(factors.cast(a.dtype), status, _SINGULAR, checks)
    return [factors, (swaps + 1).cast(DType.int32), status]


@rule("linalg_lu_factor")
def lu(call: Call, a: Array, pivots: bool) -> list[Array]:
    return lu_with_status(call, a, pivots)[:2]


def _pivots(a: Array) -> Array:
    """Numbers whose product is the determinant."""
    factors, _, swaps = _eliminated(a.cast(DType.float64))
    pivots = _diagonal(factors)
    return a.builder.where(swaps.eq(a.builder.iota(swaps.shape[-1:])), pivots, -pivots)


@rule("linalg_det", "det")
def determinant(call: Call, a: Array) -> Array:
    return _pivots(a).prod(-1).cast(call.dtype)


@rule("linalg_slogdet", "slogdet")
def sign_and_log_determinant(call: Call, a: Array) -> list[Array]:
    pivots = _pivots(a)
    signs = (pivots > 0).cast(call.dtype) - (pivots < 0).cast(call.dtype)
    return [signs.prod(-1), abs(pivots).log().sum(-1).cast(call.dtype)]


@rule("logdet")
def log_determinant(call: Call, a: Array) -> Array:
    sign, logarithm = sign_and_log_determinant(call, a)
    return call.builder.where(sign < 0, math.nan, logarithm)


@rule("linalg_cholesky_ex")
def cholesky_with_status(call: Call, given: Array, upper: bool, checks: bool = True) -> list[Array]:
    a = (given.transpose(-1, -2) if upper else given).cast(DType.float64)
    where, (rows, columns) = call.builder.where, _places(a)
    for step in range(_side(a.shape[-1])):
        column = a.narrow(-1, step, 1)
        column = column / column.narrow(-2, step, 1).sqrt()
        a = where(columns.eq(step), column, where(columns > step, a - column * column.transpose(-1, -2), a))
    status, a = _first(~(_diagonal(a) > 0)), where(rows >= columns, a, 0).cast(given.dtype)
    a = _checked(a.transpose(-1, -2) if upper else a, status, "the matrix is not positive-definite", checks)
    return [a, status]


@rule("linalg_cholesky", "cholesky")
def cholesky(call: Call, a: Array, upper: bool) -> Array:
    return cholesky_with_status(call, a, upper)[0]


@rule("cholesky_solve")
def cholesky_solve(call: Call, b: Array, factor: Array, upper: bool, *_: Any) -> Array:
    lower = (factor.transpose(-1, -2) if upper else factor).cast(DType.float64)
    x = _substituted(lower, b.broadcast(call.shape).cast(DType.float64), upper=False)
    return _substituted(lower.transpose(-1, -2), x, upper=True).cast(call.dtype)


@rule("cholesky_inverse")
def cholesky_inverse(call: Call, factor: Array, upper: bool) -> Array:
    x = cholesky_solve(call, _identity(factor), factor, upper)
    return _checked(x, _first(_diagonal(factor).eq(0)), _SINGULAR)
