"""Scalars as the 64-bit words of a frame."""

import struct

from devir.runtime.dtypes import DType

_FLOAT = struct.Struct("d")
_WORD = struct.Struct("q")


def to_word(value: int | float) -> int:
    return _WORD.unpack(_FLOAT.pack(value))[0] if isinstance(value, float) else value


def from_word(word: int, dtype: DType) -> int | float:
    if dtype.is_float:
        return _FLOAT.unpack(_WORD.pack(word))[0]
    return bool(word) if dtype is DType.bool else word
