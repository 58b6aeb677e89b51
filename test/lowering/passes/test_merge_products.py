"""Merged products give the same results in fewer kernels, and store no weight twice."""

import pytest
import torch
from torch import nn

import devir
from devir.lowering.backends.cpu.gemm.dots import dot_for
from devir.lowering.backends.cpu.target import host_target
from devir.runtime.dtypes import DType

WIDTH = 64


@pytest.fixture(autouse=True)
def emulated():
    torch.manual_seed(0)
    with devir.emulate_cuda():
        yield


class Layers(nn.Module):
    def __init__(self, function, hidden=WIDTH):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Linear(WIDTH, hidden), nn.Linear(WIDTH, hidden, bias=False)
        self.c, self.table = nn.Linear(WIDTH, 40), nn.Embedding(hidden, WIDTH)
        self.table.weight = self.b.weight

    def forward(self, x):
        return self.function(self, x)

    def other(self, x):
        return self.a(x) * 2, self.b(x)


def usage(model, x, device, **options):
    program = devir.compile(model, (x,), device=device, **options)
    with torch.no_grad():
        torch.testing.assert_close(
            program(x), model(x), **({"atol": 0.02, "rtol": 0.02} if x.itemsize == 2 else {})
        )
    return program.explain().devices[device]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_biases_and_scales_stay_in_the_epilogue(device, dtype):
    model = Layers(lambda m, x: torch.cat([(m.a(x) * 0.3).flip(0), m.b(x).flip(0), m.c(x).flip(0)], 1)).to(
        dtype
    )
    # A CPU without a dot product for bfloat16 widens the input first.
    widens = device == "cpu" and dtype is torch.bfloat16 and not dot_for(host_target(), DType.bfloat16)
    assert usage(model, torch.randn(7, WIDTH, dtype=dtype), device).kernels == 2 + widens


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize(("rows", "hidden"), [(1, 64), (45, 192)])
def test_a_gate_is_one_kernel(device, rows, hidden):
    model = Layers(lambda m, x: m.b(x) * nn.functional.silu(m.a(x)), hidden)
    assert usage(model, torch.randn(2, rows, WIDTH), device).kernels == 1


def test_a_gate_whose_halves_are_not_whole_panels_is_right():
    usage(Layers(lambda m, x: m.a(x).sigmoid() * m.b(x), 37), torch.randn(5, WIDTH), "cpu")


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (m.a(x), m.b(x), m.b(x + 1)),
        lambda m, x: m.a(y := m.a(x).tanh() * m.b(x)).tanh() * m.b(y),
        lambda m, x: (m.a(y := m.table(x.argmax(1))), m.b(y)),
    ],
    ids=["used alone too", "repeated", "tied to a table"],
)
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_no_weight_is_stored_twice(function, device):
    assert usage(Layers(function), torch.randn(7, WIDTH), device).weights < 2.2 * WIDTH * WIDTH * 4


def test_entries_share_the_merged_weight():
    model, x = Layers(lambda m, x: (m.a(x), m.b(x))), torch.randn(7, WIDTH)
    program = devir.compile(model, entries={name: {"args": (x,)} for name in ("forward", "other")})
    torch.testing.assert_close(program["other"](x), model.other(x))
    assert program.explain().devices["cpu"].weights < 2.2 * WIDTH * WIDTH * 4


def test_products_on_different_devices_stay_apart():
    model, x = Layers(lambda m, x: (m.a(x), m.c(x))), torch.randn(7, WIDTH)
    program = devir.compile(model, (x,), device_map={"a": "cuda:0", "c": "cpu"})
    torch.testing.assert_close(program(x), model(x))
    assert [program.explain().devices[name].kernels for name in ("cpu", "cuda:0")] == [1, 1]
