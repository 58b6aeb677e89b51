"""Attention that a model writes out becomes one op, where that gives eager's results."""

import math

import pytest
import torch

import devir
from devir.dialect import reference
from devir.lowering.framework.manager import run_passes
from devir.lowering.passes.prepare.recognize_attention import RecognizeAttention
from devir.lowering.pipeline import before_placement
from devir.lowering.placement_phase import placement_passes
from devir.runtime.interop.libraries import host_array
from devir.runtime.interop.torch_adapter import to_torch

from support.eager import assert_same, operations

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    with devir.emulate_cuda():
        yield request.param


def arguments(dtype, keys=7):
    """The second query sees no key."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 3, length, 8).to(dtype) for length in (5, keys, keys))
    hidden = torch.rand(2, 1, 5, keys) > 0.6
    hidden[:, :, 1] = True
    return q, k, v, hidden, torch.randn(3, 5, keys).to(dtype)


def least(x):
    return torch.finfo(x.dtype).min


def additive(hidden, like, number):
    return torch.zeros(hidden.shape, dtype=like.dtype).masked_fill(hidden, number)


def divided(q, k, v, hidden, bias):
    return torch.softmax(q @ k.mT / math.sqrt(8), -1) @ v


def scaled_inputs(q, k, v, hidden, bias):
    return ((q * 0.5) @ (k / 2).mT - bias).softmax(-1) @ v


def filled(q, k, v, hidden, bias):
    return (q @ k.mT * 0.3).masked_fill(hidden, -math.inf).softmax(-1) @ v


def filled_before_the_scale(q, k, v, hidden, bias):
    return ((q @ k.mT).masked_fill(hidden, -1e4) / 3).softmax(-1) @ v


def chosen_and_added(q, k, v, hidden, bias):
    return (torch.where(~hidden, q @ k.mT * 0.3, least(q)) + bias).softmax(-1) @ v


def added_and_filled(q, k, v, hidden, bias):
    return (q @ k.mT * 0.3 + bias).masked_fill(hidden, -5.0).softmax(-1) @ v


def as_in_transformers(q, k, v, hidden, bias):
    scores = torch.matmul(q, k.transpose(2, 3)) * 0.3 + additive(hidden, q, least(q))
    weights = torch.nn.functional.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
    return torch.matmul(torch.nn.functional.dropout(weights, 0.1, training=False), v).transpose(1, 2)


def widened(q, k, v, hidden, bias):
    return (q.float() @ k.float().mT * 0.3 + bias).softmax(-1).to(v.dtype) @ v


def batched(q, k, v, hidden, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = torch.baddbmm(bias.repeat(2, 1, 1), q, k.mT, alpha=0.3).unflatten(0, (2, 3))
    return torch.bmm(scores.masked_fill(hidden, -math.inf).flatten(0, 1).softmax(-1), v)


def summed(q, k, v, hidden, bias):
    weights = (torch.einsum("bhid,bhjd->bhij", q, k) * 0.3 + bias).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", weights, v)


def returns_probabilities(q, k, v, hidden, bias):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def along_queries(q, k, v, hidden, bias):
    return (q @ k[:, :, :5].mT).softmax(-2) @ v[:, :, :5]


def transposed_probabilities(q, k, v, hidden, bias):
    return (q @ k[:, :, :5].mT).softmax(-1).mT @ v[:, :, :5]


def masked_afterwards(q, k, v, hidden, bias):
    return (q @ k.mT).softmax(-1).masked_fill(hidden, 0) @ v


def rounded_scores(q, k, v, hidden, bias):
    return (q @ k.mT).bfloat16().float().softmax(-1) @ v


def scaled_bias(q, k, v, hidden, bias):
    return ((q @ k.mT + bias) * 0.5).softmax(-1) @ v


def subtracted_scores(q, k, v, hidden, bias):
    return (bias - q @ k.mT).softmax(-1) @ v


def two_fills(q, k, v, hidden, bias):
    return (q @ k.mT).masked_fill(hidden, -1.0).masked_fill(bias > 0, -2.0).softmax(-1) @ v


def check(got, function, inputs):
    tolerance = TOLERANCES[inputs[0].dtype]
    assert_same(got, function(*inputs), atol=tolerance, rtol=tolerance)


def rewritten(function, inputs):
    """The module after the pass, whose results are compared with eager's."""
    module = devir.to_ir(function, inputs)
    run_passes(module, [*before_placement(), *placement_passes(), RecognizeAttention()])
    first, *others = (to_torch(x.copy()) for x in reference.evaluate(module, *map(host_array, inputs)))
    check((first, *others) if others else first, function, inputs)
    return module


def is_recognized(function, inputs):
    module = rewritten(function, inputs)
    return operations(module).keys().isdisjoint({"devir.matmul", "devir.softmax"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        divided,
        scaled_inputs,
        filled,
        filled_before_the_scale,
        chosen_and_added,
        added_and_filled,
        as_in_transformers,
        widened,
        batched,
        summed,
    ],
)
def test_the_usual_spellings_are_recognized(function, dtype):
    assert is_recognized(function, arguments(dtype))


@pytest.mark.parametrize(
    "function",
    [
        returns_probabilities,
        along_queries,
        transposed_probabilities,
        masked_afterwards,
        rounded_scores,
        scaled_bias,
        subtracted_scores,
        two_fills,
    ],
)
def test_other_computations_stay_as_they_are(function):
    assert not is_recognized(function, arguments(torch.float32))


def absorbed(q, k, v, hidden, bias):
    return (q @ k.mT * 0.3 + additive(hidden, q, -1e4)).softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(filled, torch.float32), (chosen_and_added, torch.float16), (absorbed, torch.bfloat16)],
)
def test_a_query_that_sees_no_key_gives_what_eager_does(function, dtype, device):
    inputs = arguments(dtype)
    program = devir.compile(function, inputs, device=device)
    assert any("attention" in launch.kernel for launch in program.profile(*inputs).kernels)
    check(program(*inputs), function, inputs)


def with_least_number(q, k, v, hidden, bias):
    return (q @ k.mT + additive(hidden, q, least(q))).softmax(-1) @ v


@pytest.mark.parametrize("function", [filled, with_least_number])
def test_a_hidden_key_that_is_not_finite_gives_what_eager_does(function, device):
    _, k, v, hidden, _ = inputs = arguments(torch.float32, keys=200)
    hidden[:] = torch.arange(200) > 3
    v[0, 0, 199, 2], v[0, 1, 150, 5], k[1, 2, 170, 0] = math.nan, math.inf, math.nan
    assert is_recognized(function, inputs)
    check(devir.compile(function, inputs, device=device)(*inputs), function, inputs)


def test_no_keys_give_zeros(device):
    shapes = [(5, 8), ("n", 8)]
    builder = devir.Builder()
    q, k = (builder.input(name, shape, "float32", "cpu") for name, shape in zip("qk", shapes, strict=True))
    with builder.on(device):
        result = (q.to(device) @ k.to(device).T).softmax(1) @ k.to(device)
    program = devir.compile(builder.finish(result.to("cpu")))
    assert not program(torch.ones(5, 8), torch.ones(0, 8)).any()


@pytest.mark.parametrize(
    ("repeat", "groups"),
    [
        (lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2), "2x3x1x7x8"),
        (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), "2x6x7x8"),
    ],
    ids=["neighbours", "apart"],
)
def test_neighbouring_heads_that_repeat_their_keys_become_a_group(repeat, groups):
    def model(q, k, v, hidden, bias):
        return chosen_and_added(torch.cat([q, -q], 1), repeat(k), repeat(v), hidden, torch.cat([bias, -bias]))

    module = rewritten(model, arguments(torch.float32))
    (attention,) = operations(module)["devir.twice_masked_attention"]
    assert groups in str(attention.operands[1].type)
