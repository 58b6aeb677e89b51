"""Values that break careless arithmetic, and comparisons that notice."""

import math

import numpy as np
import torch

from devir.runtime.dtypes import DType
from devir.runtime.interop.libraries import host_array
from devir.runtime.interop.torch_adapter import to_torch

__all__ = ["assert_same_bits", "awkward_values", "host_array", "torch_dtype", "torch_tensor"]


def torch_dtype(dtype):
    return getattr(torch, dtype.name)


def torch_tensor(array):
    return to_torch(np.array(array))


def awkward_values(dtype):
    if dtype is DType.bool:
        return np.array([False, True])
    if dtype.is_integer:
        info = np.iinfo(dtype.numpy)
        values = [0, 1, 2, 3, 7, 100, -1, -2, -7, info.min, info.max]
        return np.array([value for value in values if value >= info.min], dtype.numpy)
    info = torch.finfo(torch_dtype(dtype))
    values = [0.0, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 7.0, info.tiny, info.tiny * info.eps, info.max, math.inf]
    return np.array([math.nan, *values, *(-value for value in values)]).astype(dtype.numpy)


def assert_same_bits(actual, expected, message=""):
    """Any NaN equals any other, since its sign and payload depend on the CPU."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), message
    if DType.of(actual.dtype).is_float:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        signs = [np.signbit(array) & ~np.isnan(array) for array in (actual, expected)]
        np.testing.assert_array_equal(actual, expected, message)
        np.testing.assert_array_equal(*signs, f"the signs of zeros differ: {message}")
    else:
        np.testing.assert_array_equal(actual, expected, message)
