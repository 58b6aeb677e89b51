"""Rewrites the uses of weights at the precisions that have been chosen for them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from devir.dialect.builders.array import Array
from devir.dialect.constants import Data, convert, memory_of, weight_origin
from devir.lowering.quantization.request import NONE
from devir.lowering.quantization.rounding import column_scales, format_for, rounded
from devir.lowering.quantization.uses import Use
from devir.runtime.dtypes import DType


@dataclass(eq=False)
class Choice:
    """A use of the weight `key`."""

    use: Use
    key: str
    precision: str = NONE
    # Whether the weight's columns may be scaled, which a table's may not.
    may_equalize: bool = False

    @property
    def origin(self) -> str:
        """The model's name for the weight, which its transpose has too."""
        return weight_origin(self.key)

    @functools.cached_property
    def data(self) -> Data:
        """It is kept, so that no other array can come to have its `identity`."""
        data = self.use.builder.data_of(self.use.weight.value)
        assert data is not None
        return data

    @functools.cached_property
    def identity(self) -> Hashable:
        """Equal for the same rows of a weight, to which each function and each transpose gives a key."""
        return self.origin, memory_of(self.use.rows(self.data))


class Narrowing:
    """Rounds each weight once, and prepares each input once, so that products of one input can merge."""

    def __init__(self) -> None:
        self._weights: dict[Hashable, Data | None] = {}
        self._scales: dict[Hashable, Data] = {}
        self._inputs: dict[Hashable, Array] = {}

    def of(self, choice: Choice, siblings: Sequence[Choice]) -> Array | None:
        """The use's new result, if it changes. `siblings` have its other input, and include it."""
        use, precision = choice.use, choice.precision
        if precision == NONE or (precision == "bf16" and use.weight.dtype.itemsize == 2):
            return None
        form = None if precision == "bf16" else format_for(int(precision[-1]), use.depth)
        scales = self._column_scales(choice, siblings) if choice.may_equalize else None
        if choice.identity not in self._weights:
            rows = use.rows(choice.data)
            self._weights[choice.identity] = (
                rounded(rows, form, scales) if form else convert(rows, DType.bfloat16)
            )
        if (narrow := self._weights[choice.identity]) is None:
            return None
        weight = use.constant(
            narrow if form else np.moveaxis(narrow, -1, use.dim), f"{choice.origin}#{precision}"
        )
        x = self._input(choice, scales) if use.multiplies else use.other
        return use.with_blocks(x, weight, form, rounds_input=True) if form else use.with_bfloat16(x, weight)

    def _column_scales(self, choice: Choice, siblings: Sequence[Choice]) -> Data:
        if choice.identity not in self._scales:
            sharing = [each for each in siblings if each.may_equalize and each.identity not in self._scales]
            scales = column_scales([each.use.rows(each.data) for each in sharing])
            self._scales |= {each.identity: scales for each in sharing}
        return self._scales[choice.identity]

    def _input(self, choice: Choice, scales: Data | None) -> Array:
        x = choice.use.other
        widest = DType.float32 if x.dtype is DType.float64 else x.dtype
        dtype = DType.bfloat16 if choice.precision == "bf16" else widest
        if (key := (x.value, dtype, x.builder.device, id(scales))) not in self._inputs:
            x = x.cast(dtype)
            if scales is not None:
                x = x * x.builder.constant(scales, f"{choice.origin}.column_scales").cast(dtype)
            self._inputs[key] = x
        return self._inputs[key]
