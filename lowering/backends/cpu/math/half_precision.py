"""Converts float16 by its bits, for CPUs on which LLVM would call a library that libc does not include."""

from __future__ import annotations

from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

_REBIAS = (127 - 15) << 23
_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F800000, 0x7C00, 0x7E00
# The bits of the float32 numbers 2**-14, 2**16 and 0.5.
_LEAST_NORMAL, _TOO_LARGE, _ONE_HALF = 113 << 23, 143 << 23, 126 << 23


def widened(bits: Value) -> Value:
    """The float32 for a float16's bits, which come as an int32."""
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.cast(DType.float32) * 2.0**-24).bitcast(DType.int32)
    normal = (magnitude >= _HALF_INFINITY).where((magnitude << 13) | _INFINITY, (magnitude << 13) + _REBIAS)
    return ((magnitude < 0x400).where(subnormal, normal) | ((bits & 0x8000) << 16)).bitcast(DType.float32)


def narrowed(value: Value) -> Value:
    """The bits, as an int32, of the float16 nearest to a float32, with ties to even."""
    bits = value.bitcast(DType.int32)
    magnitude = bits & 0x7FFFFFFF
    # Beside 0.5, a float32's last place is worth 2**-24, so the sum rounds as a subnormal must.
    subnormal = (magnitude.bitcast(DType.float32) + 0.5).bitcast(DType.int32) - _ONE_HALF
    normal = (magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    finite = (magnitude < _LEAST_NORMAL).where(subnormal, normal)
    rounded = (magnitude > _INFINITY).where(_HALF_NAN, (magnitude < _TOO_LARGE).where(finite, _HALF_INFINITY))
    return rounded | ((bits >> 16) & 0x8000)
