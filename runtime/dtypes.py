"""The element types."""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np

from devir.runtime.errors import ArgumentError


class DType(enum.Enum):
    """An element type. Its name is NumPy's and PyTorch's, and its value is PyTorch's code."""

    uint8 = 0
    int8 = 1
    int16 = 2
    int32 = 3
    int64 = 4
    float16 = 5
    float32 = 6
    float64 = 7
    bool = 11
    bfloat16 = 15

    def __init__(self, code: int) -> None:
        self.itemsize = np.dtype(self._name_.replace("bfloat", "float")).itemsize
        self.is_float = "float" in self._name_
        self.is_integer = "int" in self._name_
        self.is_signed = self.is_float or self._name_.startswith("int")

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is not DType.bfloat16:
            return np.dtype(self.name)
        import ml_dtypes  # takes half a second, so only programs that use bfloat16 pay

        return np.dtype(ml_dtypes.bfloat16)

    @property
    def compute(self) -> DType:
        """The type in which arithmetic on this type is done."""
        return DType.float32 if self.is_float and self.itemsize == 2 else self

    @staticmethod
    def of(spec: Any) -> DType:
        """The DType for a name, a NumPy dtype or a PyTorch dtype."""
        if isinstance(spec, DType):
            return spec
        name = str(spec).removeprefix("torch.")
        if name not in DType.__members__ and isinstance(spec, np.dtype | type):
            name = np.dtype(spec).name
        if name not in DType.__members__:
            raise ArgumentError(f"dtype {name} is not supported; use one of {', '.join(DType.__members__)}")
        return DType[name]
