"""Which kernels the CPU back end chooses, and that those for special cases are right."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest

import devir
from devir.dialect import reference
from devir.lowering.backends.cpu import target as targets
from devir.lowering.backends.cpu.gemm.tiles import panel_width
from devir.lowering.backends.cpu.target import TARGETS
from devir.lowering.codegen import llvm_ir
from devir.lowering.framework.manager import run_passes
from devir.lowering.host.builder import find_kernels
from devir.lowering.pipeline import after_placement
from devir.runtime.dtypes import DType

from support.programs import assert_same, random_array, run


def data(*shape, dtype=DType.float32):
    return random_array(np.random.default_rng(len(shape)), shape, dtype)


def launches(build, *arrays, symbolic=(), tolerance=1e-5, threads=None):
    """The kernel of each launch, once the results are found to be right."""
    b = devir.Builder()
    names = {size: b.size(f"n{size}", example=size) for size in set(symbolic)}
    inputs = [
        b.input(f"x{at}", [names.get(size, size) for size in x.shape], x.dtype) for at, x in enumerate(arrays)
    ]
    module = b.finish(build(b, *inputs))
    program = devir.compile(module, threads=threads)
    assert_same(run(program, *arrays)[0], reference.evaluate(module, *arrays)[0], tolerance)
    return [launch.kernel for launch in program.profile(*arrays).kernels]


def assembly(build, *arrays, target=None):
    """The machine code of the kernels, as text."""
    b = devir.Builder()
    with b.on("cpu"):
        module = b.finish(
            build(b, *(b.input(f"x{at}", x.shape, x.dtype, "cpu") for at, x in enumerate(arrays)))
        )
    chosen = targets.named_target(target) if target else targets.host_target()
    with module.editing():
        if target:
            targets.set_target(module.functions()[0], chosen)
        run_passes(module, after_placement())
        code = llvm_ir.translate(find_kernels(module, "cpu"))
    machine = llvm_ir.target_machine(chosen.triple, chosen.llvm_cpu)
    llvm_ir.optimize(code, machine, level=1)
    return machine.emit_assembly(code)


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: (x * 0.5 + x[0]).gelu(approximate=True) * 3,
        lambda b, x: (x + 1).softmax() * x,
        lambda b, x: (x + x[0]).layer_norm() * x[1] + x[2],
        lambda b, x: ((x @ b.constant(data(70, 48), name="w").T + 1).gelu() + x[:, :1]).reshape(37, 7, 10).T,
        lambda b, x: x.reshape(37, 3, 16).transpose(0, 1).attention(x[:, :16], x[:, 16:]).transpose(0, 1) + 1,
    ],
    ids=["pointwise", "softmax", "layer_norm", "matmul", "attention"],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_one_kernel(build, threads):
    assert len(launches(build, data(37, 48), threads=threads)) == 1


def test_equal_layers_share_a_kernel():
    def build(b, x):
        for layer in range(4):
            x = (x @ b.constant(data(32, 32) / (8 + layer), name=f"w{layer}")).tanh()
        return x

    kernels = launches(build, data(5, 32))
    assert (len(kernels), len(set(kernels))) == (4, 1)


def test_memory_is_reused_along_a_chain():
    b = devir.Builder()
    x = b.input("x", ["n", 256])
    for _ in range(20):
        x = x.flip(0).scan(1)
    rows = data(100, 256)
    assert devir.compile(b.finish(x)).profile(rows).peak_bytes["cpu"] <= 3 * rows.nbytes


@pytest.mark.parametrize(
    ("shape", "padding"), [((2, 40, 9, 7), 1), ((1, 64, 20, 21), 0), ((1, 32, 7, 7), (2, 1))]
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_winograd(shape, padding, symbolic):
    def build(b, x):
        return x.convolution(b.constant(data(70, shape[1], 3, 3), name="w"), padding=padding).relu()

    kernels = launches(build, data(*shape), symbolic=shape[2:] if symbolic else ())
    assert any("winograd" in kernel for kernel in kernels)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, 3e38])
def test_winograd_gives_infinities_and_nan_only_where_the_direct_sum_does(bad):
    b, rng = devir.Builder(), np.random.default_rng(0)
    x, weight = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in ((2, 20, 9, 7), (70, 20, 3, 3)))
    x[0, 3, 4, 3] = x[0, 5, 5, 4] = x[1, 19, 8, 6] = x[1, 0, 0, 0] = bad
    module = b.finish(b.input("x", x.shape).convolution(b.constant(weight / 2, name="w"), padding=1))
    program = devir.compile(module)
    assert any("winograd" in launch.kernel for launch in program.profile(x).kernels)
    np.testing.assert_allclose(program(x), reference.evaluate(module, x)[0], rtol=1e-2, atol=1e-4)


def test_a_weight_that_is_not_finite_is_not_transformed():
    weight = data(16, 16, 3, 3)
    weight[2, 3, 1, 1] = np.inf
    launches(lambda b, x: x.convolution(b.constant(weight, name="w")), data(1, 16, 9, 9))


def test_a_stated_target_does_not_go_by_this_machines_caches(monkeypatch):
    def code(target):
        return assembly(lambda b, x: x + 1, data(64, 64), target=target)

    host = targets.host_target()
    stated, default = code(host.name), code(None)
    monkeypatch.setattr(targets, "host_target", lambda: replace(host, shared_cache_bytes=64))
    assert code(host.name) == stated == default != code(None)


@pytest.mark.parametrize("symbolic", [(), (9001, 400)])
def test_a_deep_gemm(symbolic):
    one_panel = data(9001, panel_width(targets.host_target(), DType.float32, 64))
    assert len(launches(lambda b, x, y: x @ y + 1, data(400, 9001), one_panel, symbolic=symbolic)) == 1


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v2", "armv8-a"])
@pytest.mark.parametrize("dtype", [DType.int64, DType.float64, DType.float32])
def test_masked_loads_whose_lanes_are_not_all_used_compile(target, dtype):
    x = data(3, 2, 3, dtype=dtype)
    assert assembly(lambda b, x: x.permute(2, 0, 1) + 1, x, target=target)
    assert assembly(lambda b, x: x.permute(2, 0, 1).sum([]), x, target=target)


@functools.cache
def gemm_loops(target):
    """The assembly of the loops that multiply, for a tile of each width."""
    loops = []
    for vectors in (1, 2, 3, 4):
        right = data(500, vectors * TARGETS[target].lanes())
        text = assembly(lambda b, x, y: x @ y, data(24, 500), right, target=target)
        blocks = re.findall(r"(?m)^\.LBB\w+:.*\n((?:\t.*\n)*)", text)
        loops.append("".join(block for block in blocks if re.search("fmadd|fmla", block)))
    return loops


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "armv8-a"])
def test_the_tiles_of_every_width_multiply_whole_vectors(target):
    for loops in gemm_loops(target):
        assert re.search(r"vfmadd\d+ps|fmla\s+v", loops)
        assert not re.search(r"vfmadd\d+ss|fmadd\s+s", loops)


_SPILLS = pytest.mark.xfail(
    strict=True, reason="LLVM hoists the loads of the unrolled steps, and then spills"
)


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", pytest.param("armv8-a", marks=_SPILLS)])
def test_the_tiles_of_every_width_stay_in_registers(target):
    assert not re.search(r"%[xyz]mm\d+, -?\d*\(%rsp\)|st[rp]\s+q.*\[sp", "".join(gemm_loops(target)))


@pytest.mark.parametrize("count", [1, 2, 9])
@pytest.mark.parametrize("descending", [False, True])
def test_the_start_of_a_sort_is_found_without_the_rest(count, descending):
    x = data(3, 100)
    x[1, ::7] = np.nan
    kernels = launches(lambda b, x: x.argsort(1, descending).narrow(1, 0, count), x, symbolic=[100])
    assert ["partial_argsort" in kernel for kernel in kernels] == [True]


@pytest.mark.parametrize("rows", [1, 2])
def test_a_gemm_of_few_rows_at_every_depth(rows):
    b = devir.Builder()
    program = devir.compile(b.finish(b.input("x", [rows, "k"]) @ b.input("y", ["k", 70])))
    for depth in range(40):
        x, y = data(rows, depth), data(depth, 70)
        assert_same(program(x, y), x @ y)


def test_a_deep_convolution():
    x, weight = data(1, 700, 5, 5), data(64, 700, 3, 3)
    launches(lambda b, x: x.convolution(b.constant(weight, name="w"), padding=1), x)


def test_channels_stay_last_between_convolutions():
    def build(b, x):
        weight = b.constant(data(16, 16, 1, 1), name="w")
        skip = x.convolution(weight).relu()
        pooled = (skip.convolution(weight) + skip).window(3, 2, 2).window(2, 2, 2).amax((3, 5))
        return pooled.convolution(weight).mean((2, 3))

    # One to transpose the input, three GEMMs, the pooling and the mean.
    assert len(launches(build, data(1, 16, 8, 8))) == 6


@pytest.mark.parametrize("dtype", [DType.bool, DType.bfloat16, DType.float32, DType.int64], ids=str)
@pytest.mark.parametrize("symbolic", [(), (37, 50)])
def test_transposes(dtype, symbolic):
    x, y = data(3, 37, 50, dtype=dtype), data(3, 50, 37, dtype=dtype)
    assert len(launches(lambda b, x, y: x.transpose(1, 2) + y, x, y, symbolic=symbolic, tolerance=0)) == 1


@pytest.mark.parametrize("name", ["sum", "amin"])
@pytest.mark.parametrize("dtype", [DType.float32, DType.int32], ids=str)
@pytest.mark.parametrize("dims", [None, 0])
def test_a_large_reduction_to_few_results_is_shared(name, dtype, dims):
    x = data(100_003, 3, dtype=dtype)
    assert len(launches(lambda b, x: getattr(x + 9, name)(dims), x, symbolic=[100_003])) == 2


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_many_keys_and_shared_heads(causal):
    q, k = data(2, 3, 150, 24) / 4, data(2, 1, 1100, 24)
    mask = np.arange(1100) < np.array([1100, 700]).reshape(2, 1, 1, 1)
    assert len(launches(lambda b, q, k, mask: q.attention(k, k, mask, causal=causal), q, k, mask)) == 1


@pytest.mark.parametrize("queries", [1, 70])
def test_attention_in_a_sliding_window_reads_no_older_key(queries):
    q, k = data(2, queries, 24) / 4, data(2, 1100, 24)
    age = np.arange(1000, 1000 + queries)[:, None] - np.arange(1100)
    mask, spoiled = (age >= 0) & (age < 45), np.where(np.arange(1100)[:, None] < 900, np.nan, k)
    b = devir.Builder()
    inputs = [b.input(f"x{at}", x.shape, x.dtype) for at, x in enumerate((q, k, mask))]
    program = devir.compile(b.finish(inputs[0].attention(inputs[1], inputs[1], inputs[2])))
    weights = np.where(mask, np.exp(q @ k.mT / 24**0.5), 0)
    np.testing.assert_allclose(
        program(q, spoiled, mask), weights / weights.sum(-1, keepdims=True) @ k, atol=1e-5
    )


@pytest.mark.parametrize(
    ("shape", "group", "side", "settings"),
    [
        ((2, 20, 9, 17), 1, (3, 3), {"padding": 1}),
        ((1, 300, 8, 7), 1, (5, 4), {"padding": (2, 3), "stride": 2}),
        ((1, 16, 9, 11), 1, (2, 3), {"dilation": (2, 3), "stride": (1, 3)}),
        ((2, 24, 6, 9), 4, (3, 3), {"padding": 1}),
        ((3, 8, 40), 2, (7,), {"padding": 6}),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16, DType.float64], ids=str)
def test_depthwise(shape, group, side, settings, symbolic, dtype):
    def build(b, x):
        weight = b.constant(data(shape[1], group, *side, dtype=dtype), name="w")
        return x.pad(-1, 1, 2).convolution(weight, groups=shape[1] // group, **settings).relu()

    tolerance = 1e-2 if dtype is DType.bfloat16 else 1e-5
    kernels = launches(build, data(*shape, dtype=dtype), symbolic=shape[2:] * symbolic, tolerance=tolerance)
    assert any("depthwise" in kernel for kernel in kernels)


@pytest.mark.parametrize("groups", [1, 3])
def test_an_image_filter_keeps_its_channels_first(groups):
    weight = data(3, 3 // groups, 3, 5)
    build = lambda b, x: x.convolution(b.constant(weight), (1, 2), (2, 1), groups=groups)  # noqa: E731
    assert len(launches(build, data(2, 3, 20, 70), symbolic=[70])) == 2


def test_an_activation_that_reads_its_input_twice_is_an_epilogue():
    def build(b, x):
        y = x @ b.constant(data(48, 48), name="w")
        return (y * y.sigmoid()).pad(0, 1, 1).window(0, 3).sum(1)

    assert ["sigmoid" in kernel for kernel in launches(build, data(37, 48))] == [True, False]


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: x.flip(1),
        lambda b, x: x[:, 1::2],
        lambda b, x: x.pad(1, 3, 5)[:, ::3],
        lambda b, x: x.flip(1)[:, ::4],
        lambda b, x: x.unsqueeze(2).broadcast(*x.shape, 4).reshape(3, -1) | x[0, 0],
        lambda b, x: b.concat([x[..., None], x.flip(0)[..., None]], 2).reshape(3, -1) | x[0, 0],
        lambda b, x: b.concat([x[:, :32], b.concat([x[:, 16:32], x[:, :5]], 1), x], 1),
        lambda b, x: b.concat([x, x.flip(1), x[:1]], 0).pad(0, 1, 1),
    ],
)
@pytest.mark.parametrize("dtype", [DType.bool, DType.int16, DType.int64], ids=str)
@pytest.mark.parametrize("symbolic", [(), (131,)])
def test_patterns_of_lanes(build, dtype, symbolic):
    launches(build, data(3, 131, dtype=dtype), symbolic=symbolic, tolerance=0)


@pytest.mark.parametrize(("rows", "columns", "count"), [(1, 90, 1), (50, 1, 1), (3, 90, 2)])
def test_a_large_transposed_input_is_not_packed(rows, columns, count):
    x, weight = data(2, rows, 70)[: 1 + (rows > 1)], data(columns, 70)
    assert len(launches(lambda b, x, weight: x @ weight.T + 1, x, weight)) == count


@pytest.mark.parametrize(
    "dtype", [DType.bool, DType.int8, DType.int32, DType.bfloat16, DType.float32], ids=str
)
@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_at_every_length(dtype, descending):
    b = devir.Builder()
    module = b.finish(b.input("x", [2, "n"], dtype).argsort(1, descending))
    program = devir.compile(module)
    for length in (*range(40), 129, 1000):
        x = data(2, length, dtype=dtype)
        if dtype.is_float:
            x[0, ::5], x[0, 1::7], x[0, 2::7], x[1, ::9] = np.nan, 0.0, -0.0, -np.inf
        np.testing.assert_array_equal(program(x), reference.evaluate(module, x)[0])


@pytest.mark.parametrize("dtype", [DType.bool, DType.bfloat16, DType.float32, DType.int64], ids=str)
@pytest.mark.parametrize("symbolic", [(), (131,)])
@pytest.mark.parametrize("width", [1, 3, 131])
def test_stores_around_the_caches(dtype, symbolic, width, monkeypatch):
    def build(b, x):
        return x * x[0] + x.flip(0)

    x, small = data(70, width, dtype=dtype), replace(targets.host_target(), shared_cache_bytes=64)
    monkeypatch.setattr(targets, "host_target", lambda: small)
    launches(build, x, symbolic=symbolic)
    if width == 131:
        assert re.search("movnt|stnp", assembly(build, x))
