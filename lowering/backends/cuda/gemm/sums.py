"""The sums that a warp keeps in registers, and how tensor cores add to them in each dtype."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from devir.lowering.backends.cuda.function import joined, lane_of
from devir.lowering.backends.cuda.warp import instructions
from devir.lowering.codegen.function import FunctionBuilder
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

# TF32 lacks the low 13 bits of a float32.
_HALF_STEP, _KEPT_BITS = 1 << 12, -(1 << 13)
_SIGN_AND_EXPONENT = -(1 << 23)


class Sums:
    """`shape` counts the fragments down and across."""

    # Up to this k, `add_exactly` is needed for the accuracy of eager.
    too_short = 0

    def __init__(self, code: FunctionBuilder, dtype: DType, shape: tuple[int, int]) -> None:
        self.dtype, self.zero = dtype, code.constant(0, DType.float32).spread(4)
        self.sums = {
            place: code.variable(self.zero) for place in itertools.product(range(shape[0]), range(shape[1]))
        }

    def add(self, rows: Sequence[Value], columns: Sequence[Value], rows_are_small: bool = False) -> None:
        """The product of each fragment of the left input with each of the right one.

        `rows_are_small` saves instructions, but a NaN or one of the largest numbers in them may be lost.
        """
        if self.dtype is DType.float32:
            rows, columns = [_rounded(row, rows_are_small) for row in rows], list(map(_rounded, columns))
        for (down, across), total in self.sums.items():
            total.set(instructions.mma(rows[down], columns[across], total.get(), self.dtype))

    def add_exactly(self, rows: Sequence[Sequence[Value]], columns: Sequence[Sequence[Value]]) -> None:
        """Without tensor cores, from vectors of the lane's two rows and two columns in each fragment."""
        for (down, across), total in self.sums.items():
            pairs = enumerate(itertools.product(rows[down], columns[across]))
            total.set(joined([dot(row, column, lane_of(total.get(), at)) for at, (row, column) in pairs]))

    def scale(self, factors: Value) -> None:
        """Multiplies each fragment by this one."""
        for total in self.sums.values():
            total.set(total.get() * factors)

    def totals(self) -> dict[tuple[int, int], Value]:
        return {place: total.get() for place, total in self.sums.items()}


class SplitSums(Sums):
    """Float32 as three TF32 products: that of the rounded inputs, and two that correct it."""

    # Each product lacks its last bit or two. A longer sum makes up for that, by rounding less often.
    too_short = 32

    def __init__(self, code: FunctionBuilder, dtype: DType, shape: tuple[int, int]) -> None:
        super().__init__(code, dtype, shape)
        self.corrections = {place: code.variable(self.zero) for place in self.sums}

    def add(self, rows: Sequence[Value], columns: Sequence[Value], rows_are_small: bool = False) -> None:
        lefts, rights = [_split(row, rows_are_small) for row in rows], list(map(_split, columns))
        for (down, across), total in self.sums.items():
            (left, left_rest), (right, right_rest) = lefts[down], rights[across]
            correction = self.corrections[down, across]
            correction.set(instructions.mma(left_rest, right, correction.get(), self.dtype))
            correction.set(instructions.mma(left, right_rest, correction.get(), self.dtype))
            # A tensor core truncates its sums, an error that would grow with k.
            total.set(total.get() + instructions.mma(left, right, self.zero, self.dtype))

    def scale(self, factors: Value) -> None:
        super().scale(factors)
        for correction in self.corrections.values():
            correction.set(correction.get() * factors)

    def totals(self) -> dict[tuple[int, int], Value]:
        """An infinite input makes the correction NaN, where the plain sum is right already."""
        totals = {}
        for place, total in super().totals().items():
            correction = self.corrections[place].get()
            totals[place] = (total.call("absf") < math.inf).where(total + correction, total)
        return totals


def sums_for(code: FunctionBuilder, dtype: DType, shape: tuple[int, int], allows_tf32: bool) -> Sums:
    return (SplitSums if dtype is DType.float32 and not allows_tf32 else Sums)(code, dtype, shape)


def dot(left: Value, right: Value, total: Value) -> Value:
    """`total` plus the products of their lanes, in order."""
    left, right = left.cast(DType.float32), right.cast(DType.float32)
    for lane in range(left.width):
        total = lane_of(left, lane).fma(lane_of(right, lane), total)
    return total


def _rounded(words: Value, are_small: bool = False) -> Value:
    """To TF32. Added to the bits, half a step would carry the largest numbers and NaNs into another kind."""
    if are_small:
        return (words + _HALF_STEP) & _KEPT_BITS
    power, number = (each.bitcast(DType.float32) for each in (words & _SIGN_AND_EXPONENT, words))
    return instructions.fma_towards_zero(power, 2.0**-11, number).bitcast(DType.int32) & _KEPT_BITS


def _split(words: Value, are_small: bool = False) -> tuple[Value, Value]:
    rounded = _rounded(words, are_small)
    return rounded, (words.bitcast(DType.float32) - rounded.bitcast(DType.float32)).bitcast(DType.int32)
