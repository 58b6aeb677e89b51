"""The GPU's attention kernel, on the emulator."""

import numpy as np
import pytest
import torch

import devir
from devir.dialect import reference
from devir.dialect.constants import convert
from devir.runtime.dtypes import DType

from support.cuda_cases import build
from support.products import launches
from support.programs import TOLERANCES, assert_same, random_array, run

pytestmark = pytest.mark.usefixtures("emulated")


@pytest.fixture
def emulated():
    with devir.emulate_cuda():
        yield


def plain(q, k, v, mask=None):
    return q.attention(k, v, mask)


def causal(q, k, v, mask=None):
    return q.attention(k, v, mask, causal=True)


def arguments_for(shapes, dtype):
    rng = np.random.default_rng(0)
    typed = (shape if isinstance(shape[0], tuple) else (shape, dtype) for shape in shapes)
    return [random_array(rng, shape, DType.of(kind)) for shape, kind in typed]


def compare(program, module, arguments):
    for found, wanted in zip(run(program, *arguments), reference.evaluate(module, *arguments), strict=True):
        assert_same(found, wanted, TOLERANCES[DType.of(wanted.dtype)])


def profiled(program, arguments):
    return program.profile(*(devir.tensor(each, "cuda:0") for each in arguments)).kernels


def check(function, shapes, dtype, **options):
    """It also checks that shared memory has no bank conflict."""
    module = build(function, *shapes, dtype=dtype)
    program = devir.compile(module, **options)
    arguments = arguments_for(shapes, dtype)
    compare(program, module, arguments)
    assert {launch.bank_conflicts for launch in profiled(program, arguments)} == {0}
    return program


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (causal, [(2, 131, 64)] * 3, "bfloat16"),
        (plain, [(2, 3, 23, 40), (2, 1, 70, 40), (2, 1, 70, 24), (23, 70)], "float16"),
        (causal, [(2, 67, 20), (2, 75, 20), (2, 75, 7), ((2, 1, 75), "bool")], "float32"),
        (plain, [(35, 256), (41, 256), (41, 256), ((35, 41), "bool")], "bfloat16"),
        (causal, [(35, 250), (35, 250), (35, 136)], "float32"),
        (plain, [(1, 1), (1, 1), (1, 1)], "float16"),
    ],
)
def test_awkward_sizes_take_one_launch(function, shapes, dtype):
    assert launches(check(function, shapes, dtype)) == 1


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(2, 3, 1, 64), (2, 1, 300, 64), (2, 1, 300, 64), ((300,), "bool")], "bfloat16"),
        ([(2, 8), (2100, 8), (2100, 130)], "float32"),
    ],
)
def test_few_queries_split_their_keys(shapes, dtype):
    assert launches(check(plain, shapes, dtype)) == 2


def test_a_prompt_does_not_split_the_keys_of_its_cache():
    for queries, count in ((128, 2), (129, 1)):
        shapes = (queries, 16), (2048, 16), (2048, 16), (queries, 2048)
        assert launches(devir.compile(build(plain, *shapes, dtype="float16"))) == count


def from_merged_product(qkv, residual):
    """Four heads of queries and two of keys and values, which are repeated as transformers does it."""
    length = qkv.shape[0]
    heads = qkv.reshape(length, 8, 32).transpose(0, 1)
    k, v = (
        heads[at : at + 2].unsqueeze(1).broadcast(2, 2, length, 32).reshape(4, length, 32) for at in (4, 6)
    )
    return heads[:4].attention(k, v, causal=True).transpose(0, 1).reshape(length, 128) + residual


def test_views_and_an_epilogue_join_the_launch_at_any_length():
    module = build(from_merged_product, ("n", 256), ("n", 128), dtype="bfloat16")
    program = devir.compile(module)
    assert launches(program) == 1
    for length in (0, 1, 65):
        compare(program, module, arguments_for([(length, 256), (length, 128)], "bfloat16"))


def test_each_call_decides_whether_to_split():
    def transposed_keys(q, k, v, mask):
        return q.attention(k.T, v, mask, scale=-0.3)

    module = build(transposed_keys, ("m", 16), (16, "n"), ("n", 16), ("m", "n"), dtype="float16")
    program = devir.compile(module)
    for queries, keys, count in [(3, 0, 1), (3, 256, 1), (3, 257, 2), (70, 259, 1), (70, 600, 2)]:
        arguments = arguments_for([(queries, 16), (16, keys), (keys, 16), (queries, keys)], "float16")
        compare(program, module, arguments)
        assert len(profiled(program, arguments)) == count


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_form_for_sm_75_gives_the_same(dtype):
    check(causal, [(19, 16), (70, 16), (70, 16), ((19, 70), "bool")], dtype, gpu_target="sm_75")


@pytest.mark.parametrize("kind", ["bool", "bfloat16"])
def test_a_decoding_step_reads_only_the_keys_that_its_mask_leaves(kind):
    shapes = [(1, 64), (8192, 64), (8192, 64), ((8192,), kind)]
    module = build(plain, *shapes, dtype="bfloat16")
    program, (*inputs, _) = devir.compile(module), arguments_for(shapes, "bfloat16")

    def bytes_read(seen, hidden=-np.inf):
        mask = seen if kind == "bool" else convert(np.where(seen, 0, hidden), DType.bfloat16)
        compare(program, module, [*inputs, mask])
        return profiled(program, [*inputs, mask])[0].global_bytes

    key = np.arange(8192)
    whole = bytes_read(key >= 0)
    assert bytes_read((key < 4) | (key > 8000)) < whole / 3
    assert bytes_read(key < 0) < whole / 3
    # The least finite number hides a key only beside one that is seen.
    assert bytes_read(key < 2048, -3.3e38) < whole / 2
    bytes_read(key < 0, -3.3e38)


def test_causal_attention_skips_the_later_keys():
    shapes = [(512, 16)] * 3
    programs = (check(function, shapes, "float16") for function in (causal, plain))
    half, whole = (profiled(each, arguments_for(shapes, "float16"))[0].global_bytes for each in programs)
    assert half < 0.65 * whole


def test_float32_is_as_accurate_as_eager_and_keeps_infinities():
    program = devir.compile(build(plain, *[(4, 50, 32)] * 3))
    q, k, v = torch.randn(3, 4, 50, 32, generator=torch.Generator().manual_seed(0)) * 3

    def attend():
        return torch.from_numpy(run(program, q.numpy(), k.numpy(), v.numpy())[0].to("cpu").numpy())

    def eager(dtype):
        return (q.to(dtype) @ k.to(dtype).mT / 32**0.5).softmax(-1) @ v.to(dtype)

    exact = eager(torch.float64)
    assert (attend() - exact).norm() <= (eager(torch.float32) - exact).norm()
    v[0, 49, 3], v[0, 7, 4], k[1, 5, 0], q[2, 9, 1] = torch.inf, -torch.inf, torch.inf, torch.nan
    torch.testing.assert_close(attend(), eager(torch.float32), equal_nan=True, atol=1e-4, rtol=1e-4)
