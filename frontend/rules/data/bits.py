"""The rule for reading a tensor's bytes as another dtype."""

from __future__ import annotations

from devir.dialect.builders.array import Array
from devir.frontend.rules.registry import Call, rule
from devir.runtime.dtypes import DType

_INTEGERS = {1: DType.int8, 2: DType.int16, 4: DType.int32, 8: DType.int64}


@rule("view.dtype", "view_copy.dtype")
def view_as_dtype(call: Call, x: Array) -> Array:
    return reinterpreted(x, call.dtype)


def reinterpreted(x: Array, dtype: DType) -> Array:
    """The last dimension grows or shrinks with the size of an element, whose low bytes come first."""
    old, new = x.dtype.itemsize, dtype.itemsize
    bits = _same_size(x, _INTEGERS[old])
    if old != new:
        wide, width, parts = _INTEGERS[max(old, new)], 8 * min(old, new), max(old, new) // min(old, new)
        shifts = x.builder.iota([parts], 0, wide) * width
        if old > new:
            bits = bits.unsqueeze(-1).shift_right(shifts).reshape(*x.shape[:-1], x.shape[-1] * parts)
        else:
            bits = bits.reshape(*x.shape[:-1], x.shape[-1] // parts, parts).cast(wide)
            bits = (bits & (2**width - 1)).shift_left(shifts).sum(-1)
    return _same_size(bits.cast(_INTEGERS[new]), dtype)


def _same_size(x: Array, dtype: DType) -> Array:
    return x.cast(dtype) if x.dtype is dtype or DType.bool in (x.dtype, dtype) else x.bitcast(dtype=dtype)
