"""A product with matrices that are chosen from a weight."""

import pytest
import torch

import devir

from support.quantized import error

EXPERTS, DEPTH, COLUMNS = 6, 96, 200


class Experts(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(EXPERTS, COLUMNS, DEPTH).to(dtype), requires_grad=False)

    def forward(self, x, chosen):
        return (x @ torch.index_select(self.weight.mT, 0, chosen)).relu()


@pytest.mark.parametrize(
    "device, dtype, rows",
    [
        ("cpu", torch.float32, 1),
        ("cpu", torch.float32, 9),
        ("cpu", torch.bfloat16, 9),
        ("cuda:0", torch.float32, 1),
        ("cuda:0", torch.bfloat16, 9),
        ("cuda:0", torch.float64, 2),
    ],
)
def test_the_chosen_matrices_are_read_where_they_lie(device, dtype, rows):
    torch.manual_seed(0)
    model, x, chosen = Experts(dtype), torch.randn(3, rows, DEPTH).to(dtype), torch.tensor([5, 0, 5])
    with devir.emulate_cuda():
        program = devir.compile(model, (x, chosen), device=device)
        expected = (x.double() @ model.weight.double().mT[chosen]).relu().to(dtype)
        torch.testing.assert_close(program(x, chosen), expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-4)
        assert program.profile(x, chosen).peak_bytes[device] < 1.45 * model.weight.nbytes
        with pytest.raises(devir.Error, match="out of range"):
            program(x, chosen + 1)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("precision, bits, bound", [("bf16", 16, 0.01), ("int8", 8, 0.02), ("int4", 4, 0.15)])
def test_quantized_matrices_are_read_where_they_lie(precision, bits, bound, rows, device):
    torch.manual_seed(0)
    model, x, chosen = Experts(torch.float32), torch.randn(3, rows, DEPTH), torch.tensor([5, 0, 5])
    with devir.emulate_cuda():
        program = devir.compile(model, (x, chosen), device=device, quantize=precision)
        assert 1e-4 < error(program(x, chosen), model(x, chosen)) < bound
        activations = 3 * rows * (2 * DEPTH + COLUMNS) * 4
        assert (
            program.profile(x, chosen).peak_bytes[device]
            < 1.3 * model.weight.numel() * bits / 8 + activations
        )
        with pytest.raises(devir.Error, match="out of range"):
            program(x, chosen + 1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, chosen: x @ chosen.mT,
        lambda x, chosen: chosen @ x.mT,
        lambda x, chosen: chosen + x,
        lambda x, chosen: x @ chosen + chosen,
    ],
)
def test_matrices_that_are_gathered_for_other_uses_are_quantized_too(forward):
    torch.manual_seed(0)
    weight, x, chosen = torch.randn(40, DEPTH, DEPTH), torch.randn(2, DEPTH, DEPTH), torch.tensor([5, 0])
    program = devir.compile(lambda x, chosen: forward(x, weight[chosen]), (x, chosen), quantize="int8")
    assert 1e-4 < error(program(x, chosen), forward(x, weight[chosen])) < 0.02
    assert program.profile(x, chosen).peak_bytes["cpu"] < weight.nbytes * 0.6


def test_a_table_of_small_matrices_stays_exact():
    angles, places = torch.randn(50, 1, 64), torch.tensor([3, 49])
    program = devir.compile(lambda places: angles[places], (places,), quantize="int8")
    assert torch.equal(program(places), angles[places])
