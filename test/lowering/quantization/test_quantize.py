"""`quantize=` makes programs smaller, and keeps them close to the model."""

import numpy as np
import pytest
import torch
from torch import nn

import devir
from devir.cli import main
from devir.dialect.ops.quantized.blocks import BlockFormat
from devir.lowering.backends.cpu.gemm.dots import dot_for
from devir.lowering.backends.cpu.target import host_target
from devir.lowering.quantization.rounding import format_for, rounded
from devir.runtime.dtypes import DType

from support.quantized import error, weight_bytes

BITS = {"bf16": 16, "int8": 8, "int4": 4}
# Of the result's norm, after a few layers.
ERRORS = {"bf16": 0.01, "int8": 0.02, "int4": 0.2}
# Without VNNI, an input's scale also covers the sums of neighbours, which are larger by the root of 2.
INT8_ERROR_HERE = ERRORS["int8"] * (2**0.5 if dot_for(host_target(), DType.int8).saturates else 1)


class Decoder(nn.Module):
    def __init__(self, width=96, tied=True):
        super().__init__()
        self.table = nn.Embedding(192, width)
        self.gate, self.up = nn.Linear(width, 192), nn.Linear(width, 192)
        self.down, self.head = nn.Linear(192, width), nn.Linear(width, 192, bias=False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.table(tokens)
        return self.head(self.down(nn.functional.silu(self.gate(x)) * self.up(x)))


TOKENS = torch.arange(0, 192, 19)[None]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("precision", BITS)
def test_a_tied_table_is_narrow_and_stored_once(precision, device, tmp_path):
    model = Decoder().eval()
    with devir.emulate_cuda():
        program = devir.compile(model, (TOKENS,), quantize=precision, device=device)
        assert 1e-4 < error(program(TOKENS), model(TOKENS)) < ERRORS[precision]
    table, layers, biases = 192 * 96, 3 * 96 * 192, 4 * (2 * 192 + 96)
    nominal = (table * max(BITS[precision], 8) + layers * BITS[precision]) / 8 + biases
    assert 0.95 * nominal < weight_bytes(program, tmp_path) <= 1.1 * nominal


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_convolutions(precision, device):
    model = nn.Sequential(
        nn.Conv2d(3, 44, 3, padding=1),
        nn.Conv2d(44, 64, (3, 2), stride=2, padding=1, dilation=(1, 2)),
        nn.Conv2d(64, 64, 3, groups=64, padding=1),
        nn.Conv2d(64, 32, 1, groups=2),
    ).eval()
    x = torch.randn(2, 3, 7, 6)
    with devir.emulate_cuda():
        program = devir.compile(model, (x,), quantize=precision, device=device)
        assert 1e-4 < error(program(x), model(x)) < ERRORS[precision]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_results_keep_the_models_dtype(dtype):
    model = Decoder().to(dtype).eval()
    found = devir.compile(model, (TOKENS,), quantize="int8")(TOKENS)
    assert found.dtype == dtype and error(found, model(TOKENS)) < INT8_ERROR_HERE


@pytest.mark.parametrize("precision", BITS)
def test_products_of_one_input_still_merge(precision):
    launches = devir.compile(Decoder().eval(), (TOKENS,), quantize=precision).profile(TOKENS).kernels
    assert sum("matmul" in launch.kernel for launch in launches) == 3


def test_a_mapping_chooses_for_each_submodule():
    precisions = {"": "int4", "gate": None, "up": "bf16", "head": "int8"}
    text = str(devir.to_ir(Decoder(tied=False), (TOKENS,), quantize=precisions))
    for key in (
        "table.weight#int8",
        "gate.weight#folded",
        "up.weight#bf16",
        "down.weight#int4",
        "head.weight#int8",
    ):
        assert key in text


def test_int4_keeps_shared_keys_and_values_wider():
    class Projections(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(96, outputs) for outputs in (96, 32, 32))

        def forward(self, x):
            return self.q(x), self.k(x), self.v(x)

    text = str(devir.to_ir(Projections(), (torch.ones(1, 96),), quantize="int4"))
    assert all(key in text for key in ("q.weight#int4", "k.weight#int8", "v.weight#int8"))


def test_int4_keeps_the_small_weights_that_meet_large_inputs():
    model, x = nn.Linear(96, 64, bias=False), torch.randn(4, 96)
    model.weight[:, :8] /= 50
    x[:, :8] *= 50
    assert error(devir.compile(model, (x,), quantize="int4")(x), model(x)) < 0.1


def test_naming_a_sensitive_layer_overrides_its_protection():
    assert "table.weight#int4" in str(devir.to_ir(Decoder(tied=False), (TOKENS,), quantize={"table": "int4"}))


@pytest.mark.parametrize(
    ("quantize", "message"),
    [
        ("int3", "quantize='int3' is not valid; use 'bf16', 'int8', 'int4'"),
        (True, "quantize=True is not valid"),
        ({"gate": 8}, r"quantize\['gate'\]=8 is not valid"),
        ({0: "int8"}, "use submodule paths"),
        ({"gates": "int8"}, "quantize names 'gates', which is not a submodule; did you mean 'gate'"),
    ],
)
def test_bad_requests(quantize, message):
    with pytest.raises(devir.Error, match=message):
        devir.compile(Decoder(), (TOKENS,), quantize=quantize)


def test_a_weight_that_is_not_finite_is_left_alone():
    model, x = nn.Linear(64, 4), torch.ones(1, 64)
    model.weight[1, 3] = torch.inf
    torch.testing.assert_close(devir.compile(model, (x,), quantize="int8")(x), model(x))


def test_torch_compile_takes_a_precision():
    model = Decoder().eval()
    torch.compiler.reset()
    found = torch.compile(model, backend="devir", options={"quantize": "int8"})(TOKENS)
    assert 1e-4 < error(found, model(TOKENS)) < ERRORS["int8"]


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_is_within_half_a_step(bits):
    weight = np.random.default_rng(0).normal(size=(6, 200)).astype(np.float32)
    weight *= np.float32([[0], [1e-30], [1e-3], [1], [1e30], [1]])
    weight[5] = 3
    form = BlockFormat(bits, 40)
    step = (np.ptp(weight, axis=1, keepdims=True) * 1.02) / (2**bits - 1)
    assert (abs(form.unpack(rounded(weight, form)) - weight) <= step / 2).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_scales_and_padding_add_at_most_a_tenth(bits):
    for depth in [*range(80, 4200, 16), 1000, 11008]:
        form = format_for(bits, depth)
        assert form.blocks(depth) * form.words * 32 <= 1.1 * bits * depth, depth


def test_a_budget_sees_the_narrow_bytes():
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))).eval(), torch.randn(1, 256)
    with devir.emulate_cuda():
        # One layer alone takes 256 KiB in float32.
        options = {"device": "cuda:0", "memory_budget": {"cuda:0": "240KiB"}}
        assert error(devir.compile(model, (x,), quantize="int8", **options)(x), model(x)) < ERRORS["int8"]


def test_the_command_line(tmp_path):
    model, path = Decoder(tied=False).eval(), tmp_path / "decoder.pt2"
    torch.export.save(torch.export.export(model, (TOKENS,)), path)
    flags = ["--quantize", "int4", "--quantize", "up=none"]
    assert main(["compile", str(path), "-o", str(tmp_path / "decoder.devir"), *flags]) == 0
    expected = devir.compile(model, (TOKENS,), quantize={"": "int4", "up": None})(TOKENS)
    assert torch.equal(torch.as_tensor(devir.load(tmp_path / "decoder.devir")(TOKENS)), expected)


def test_quantized_ir_can_be_copied_and_compiled_for_any_length():
    model, shapes = Decoder().eval(), ({1: torch.export.Dim("length", max=64)},)
    module = devir.to_ir(model, (TOKENS,), dynamic_shapes=shapes, quantize="int8")
    program = devir.compile(module.clone())
    for tokens in (TOKENS[:, :2], TOKENS):
        assert error(program(tokens), model(tokens)) < INT8_ERROR_HERE
