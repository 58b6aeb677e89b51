"""Random PyTorch functions give eager's results on both back ends."""

import os
import re

import pytest
import torch

import devir

from support.torch_programs import torch_program

SEEDS = range(int(os.environ.get("DEVIR_TEST_PROGRAMS", "60")) // 10)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_function(seed):
    case = torch_program(seed)
    print(case.source)
    function = case.function
    with devir.emulate_cuda(count=1):
        for device in ("cpu", "cuda"):
            program = devir.compile(function, case.calls[0], None, case.dynamic_shapes, device)
            for call in case.calls:
                try:
                    results = program(*call)
                except devir.Error as error:
                    # Tracing may fix or bound a size, and then the call must say so.
                    assert call is not case.calls[0] and re.search("argument|was traced for", str(error))
                    continue
                for found, wanted, tolerance in zip(results, function(*call), case.tolerances, strict=True):
                    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sums_of_negative_zeros(device):
    def function(x):
        return x.cumsum(0), x.cumsum(1), x.half().cumsum(1), x.sum(1), x.mean(0), x @ x.abs().T

    x = torch.full((2, 3), -0.0)
    with devir.emulate_cuda(count=1):
        results = devir.compile(function, (x,), device=device)(x)
    assert [y.signbit().tolist() for y in results] == [y.signbit().tolist() for y in function(x)]
