import itertools

import torch

from devir.dialect.types import ScalarType, TensorType, promote
from devir.runtime.dtypes import DType

from support.awkward import torch_dtype


def test_promotion_is_torch_result_type():
    operands = [(ScalarType((), DType.of(type(number))), number) for number in (True, 1, 1.0)]
    for dtype, shape in itertools.product(DType, [(), (1,)]):
        operands.append((TensorType(shape, dtype), torch.ones(shape, dtype=torch_dtype(dtype))))
    for (a, x), (b, y) in itertools.product(operands, repeat=2):
        assert promote([a, b]) is DType.of(torch.result_type(x, y)), (a, b)
