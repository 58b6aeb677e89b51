"""A softmax over scores that come a step at a time, in the fragments of `mma`.

Of each fragment a lane has two neighbouring columns in each of two rows, and four lanes have the whole rows.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from devir.lowering.backends.cuda.function import GpuFunctionBuilder, joined, lanes_of
from devir.lowering.backends.cuda.warp import instructions
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType


class RunningSoftmax:
    """`peaks` holds the greatest score so far in each of the lane's rows. All are taken `scale` > 0 times."""

    def __init__(self, code: GpuFunctionBuilder, scale: float) -> None:
        self.code, self.scale = code, scale
        self.peaks = code.variable(code.constant(-math.inf, DType.float32).spread(2))
        self._totals = code.variable(code.constant(0, DType.float32).spread(2))

    def add(self, scores: Sequence[Value]) -> tuple[list[Value], Value]:
        """The weights of `scores`, and the factor that brings a fragment of earlier sums to the new peaks."""
        earlier = self.peaks.get()
        peaks = self._across_lanes(instructions.maximum, _along_rows(instructions.maximum, earlier, scores))
        weights = [weight(each, by_row(peaks), self.scale) for each in scores]
        factors = weight(earlier, peaks, self.scale)
        self.peaks.set(peaks)
        self._totals.set(_along_rows(operator.add, self._totals.get() * factors, weights))
        return weights, by_row(factors)

    def totals(self) -> Value:
        """The sum of the weights in each of the lane's rows."""
        return self._across_lanes(operator.add, self._totals.get())

    def _across_lanes(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        for bits in (1, 2):
            value = combine(value, self.code.exchange(value, bits))
        return value


def weight(score: Value, peak: Value, scale: float) -> Value:
    """The difference comes first, since a mask may add numbers that are too large to scale."""
    gap = score - peak.eq(-math.inf).where(0.0, peak)
    return instructions.exp2(gap * (scale * math.log2(math.e)))


def by_row(pair: Value) -> Value:
    """A fragment with one number for each row."""
    return pair.shuffle(pair, (0, 0, 1, 1))


def _along_rows(combine: Callable[[Value, Value], Value], start: Value, fragments: Sequence[Value]) -> Value:
    elements = [lanes_of(each) for each in fragments]
    rows = ([x for each in elements for x in each[2 * row : 2 * row + 2]] for row in range(2))
    return joined([functools.reduce(combine, *each) for each in zip(rows, lanes_of(start), strict=True)])
