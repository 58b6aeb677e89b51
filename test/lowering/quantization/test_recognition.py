"""Models that are already quantized keep their size, and give eager's results."""

import pytest
import torch
from torch import nn

import devir

from support.quantized import error, weight_bytes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def ao():
    return pytest.importorskip("torchao.quantization")


def layers(ao, config):
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 256), nn.Linear(256, 64)).eval()
    ao.quantize_(model, config)
    return model


SCHEMES = {
    "int8": (lambda ao: ao.Int8WeightOnlyConfig(), 8),
    "dynamic int8": (lambda ao: ao.Int8DynamicActivationInt8WeightConfig(), 8),
    # Each group has a float32 scale and offset.
    "int4": (lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)), 5),
    "dynamic int8 by int4": (
        lambda ao: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(64)),
        5,
    ),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_torchao(ao, scheme, tmp_path):
    config, bits = SCHEMES[scheme]
    model, x = layers(ao, config(ao)), torch.randn(3, 256)
    program = devir.compile(model, (x,))
    assert error(program(x), model(x)) < 1e-5
    assert weight_bytes(program, tmp_path) < 1.1 * bits / 8 * 256 * 576
    assert sum("blocked_matmul" in launch.kernel for launch in program.profile(x).kernels) == 3


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_torchao_int4_in_pytorchs_own_layout(ao, device, tmp_path):
    config = pytest.importorskip("torchao.prototype.quantization.int4").PrototypeInt4WeightOnlyConfig
    model, x = nn.Sequential(nn.Linear(512, 208)).eval(), torch.randn(3, 512)
    ao.quantize_(model, config(group_size=128, set_inductor_config=False))
    with devir.emulate_cuda():
        program = devir.compile(model, (x,), device=device)
        assert error(program(x), model(x)) < 1e-5
    assert weight_bytes(program, tmp_path) < 0.7 * 512 * 208


def test_a_torchao_table_on_a_gpu(ao):
    model, tokens = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 8)).eval(), torch.tensor([[3, 49]])
    config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    ao.quantize_(model, config, lambda layer, _: isinstance(layer, nn.Embedding | nn.Linear))
    assert str(devir.to_ir(model, (tokens,), quantize="int8")).count("#int4") == 2
    with devir.emulate_cuda():
        assert error(devir.compile(model, (tokens,), device="cuda:0")(tokens), model(tokens)) < 1e-5


def test_torchao_through_torch_compile(ao):
    model, x = layers(ao, ao.Int8DynamicActivationInt8WeightConfig()), torch.randn(3, 256)
    torch.compiler.reset()
    assert error(torch.compile(model, backend="devir")(x), model(x)) < 1e-5


def test_other_schemes_are_refused_by_name(ao):
    with pytest.raises(devir.Error, match=r"(?i)float8"):
        devir.compile(layers(ao, ao.Float8WeightOnlyConfig()), (torch.randn(3, 256),))


def test_an_export_that_hides_the_scheme_is_refused(ao):
    exported = torch.export.export(layers(ao, ao.Int8WeightOnlyConfig()), (torch.randn(3, 256),))
    with pytest.raises(devir.Error, match="Int8Tensor"):
        devir.compile(exported)


@pytest.mark.parametrize("is_weight", [False, True])
def test_int_mm_is_exact_beyond_float32(is_weight):
    a, b = (torch.randint(120, 128, shape, dtype=torch.int8) for shape in ((3, 2100), (2100, 9)))
    a[0], b[:, 0] = -128, -128
    function, args = (
        ((lambda a: torch._int_mm(a, b)), (a,)) if is_weight else (lambda a, b: torch._int_mm(a, b), (a, b))
    )
    assert torch.equal(devir.compile(function, args)(*args), a.int() @ b.int())


@pytest.mark.parametrize(("group", "is_packed"), [(16, True), (48, True), (12, False), (1, False)])
def test_a_weight_dequantized_by_hand(group, is_packed):
    codes, x = torch.randint(0, 256, (10, 48 // group, group), dtype=torch.uint8), torch.randn(2, 48)
    scales, zeros = torch.rand(2, 10, 48 // group, 1)

    def function(x):
        return x @ (scales * (codes.float() - 128) + zeros).reshape(10, 48).T

    program = devir.compile(function, (x,))
    assert error(program(x), function(x)) < 1e-5
    assert any("blocked_matmul" in launch.kernel for launch in program.profile(x).kernels) == is_packed
