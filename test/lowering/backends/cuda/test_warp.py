"""The warp-level instructions on the emulator, in their forms for sm_80 and for sm_75."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

import devir
from devir.lowering.backends.cuda.function import joined, lane_of
from devir.lowering.backends.cuda.warp import fragments, instructions
from devir.lowering.codegen import llvm_ir
from devir.runtime.dtypes import DType

from support.gpu_kernels import Planted, assembled

FORMS = pytest.mark.parametrize("architectures", [(75,), (80,)], ids=["sm_75", "sm_80"])
DTYPES = pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16, DType.float32], ids=str)
MATRIX_LOADS = pytest.mark.parametrize(
    ("count", "transposed"), [(n, t) for n in (1, 2, 4) for t in (False, True)]
)


def product(dtype, a, b, c, architectures=(75, 80)):
    """One warp's `a @ b.T + c`."""

    def body(code, c, a, b):
        lane, a, b = code.thread(), a.to(DType.int32), b.to(DType.int32)
        a_words = [a[row * 8 + word] for row, word in (fragments.a_position(lane, at) for at in range(4))]
        b_words = [
            b[column * 8 + word] for word, column in (fragments.b_position(lane, at) for at in range(2))
        ]
        places = [row * 8 + column for row, column in (fragments.c_position(lane, at) for at in range(4))]
        sums = instructions.mma(joined(a_words), joined(b_words), joined([c[each] for each in places]), dtype)
        for at, place in enumerate(places):
            c[place] = lane_of(sums, at)

    return Planted(body, c, a, b, threads=32, architectures=architectures)


def operands(dtype):
    generator, depth = np.random.default_rng(0), 32 // dtype.itemsize
    a, b = (generator.integers(-99, 99, (rows, depth)).astype(dtype.numpy) for rows in (16, 8))
    return a, b, generator.integers(-99, 99, (16, 8)).astype(np.float32)


@FORMS
@DTYPES
def test_mma(dtype, architectures):
    a, b, c = operands(dtype)
    a[3, 5], c[7, 1] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float32) @ b.astype(np.float32).T + c
    np.testing.assert_array_equal(product(dtype, a, b, c, architectures).run(), expected)


@FORMS
def test_tf32_has_ten_bits_of_fraction(architectures):
    a, b = np.full((16, 8), 1 + 2**-10 + 2**-11, np.float32), np.eye(8, dtype=np.float32)
    result = product(DType.float32, a, b, np.zeros_like(a), architectures).run()
    assert set(result.flat) == {1 + 2**-10}


def test_tensor_cores_round_towards_zero():
    a, b = np.full((16, 8), -0.75, np.float32), np.eye(8, dtype=np.float32)
    assert set(product(DType.float32, a, b, np.full_like(a, -(2**23))).run().flat) == {-(2**23)}


@DTYPES
def test_each_architecture_gets_its_own_instructions(dtype):
    kernel = product(dtype, *operands(dtype))
    turing, ampere = (
        re.findall(r"mma\.sync\.aligned\.(\w+)\.row\.col\.f32\.(\w+)", ptx) for ptx in kernel.code.ptx
    )
    assert turing == [("m16n8k8", "f16")] * (2 if dtype is DType.float16 else 0)
    assert ampere == [
        {"float16": ("m16n8k16", "f16"), "bfloat16": ("m16n8k16", "bf16")}.get(
            dtype.name, ("m16n8k8", "tf32")
        )
    ]
    for architecture in ("sm_75", "sm_80", "sm_90"):
        assert assembled(kernel, architecture)["planted"].local_bytes == 0


def test_llvm_is_told_that_mma_needs_the_whole_warp(monkeypatch):
    optimized = []
    monkeypatch.setenv("DEVIR_CACHE_SIZE", "0")
    monkeypatch.setattr(llvm_ir, "optimize", lambda module, _: optimized.append(str(module)))
    product(DType.bfloat16, *operands(DType.bfloat16), architectures=(80,))
    (attributes,) = re.findall(r"call .*@llvm\.nvvm\.mma.* (#\d+)", optimized[0])
    assert f"attributes {attributes} = {{ convergent }}" in optimized[0]


def matrix_load(count, transposed):
    """It loads matrices whose elements are their own positions."""

    def body(code, result, source):
        lane, shared = code.thread(), code.shared(DType.int16, 256)
        instructions.copy_async(shared + lane * 8, source + lane * 8)
        instructions.commit_copies(code)
        instructions.wait_copies(code, 0)
        instructions.sync_warp(code)
        words = instructions.load_matrices(shared + lane * 8, count, transposed)
        (result + lane * 2 * count).store(instructions.from_words(words, DType.int16))

    return Planted(body, np.zeros((32, 2 * count), np.int16), np.arange(256, dtype=np.int16), threads=32)


@MATRIX_LOADS
def test_load_matrices(count, transposed):
    matrices, kernel = np.arange(64 * count).reshape(count, 8, 8), matrix_load(count, transposed)
    by_lane = (matrices.mT if transposed else matrices).reshape(count, 32, 2).swapaxes(0, 1)
    np.testing.assert_array_equal(kernel.run(), by_lane.reshape(32, -1))
    assert assembled(kernel, "sm_75") and assembled(kernel, "sm_80")


def cutlass_layout(header, traits, member):
    """The position of each value of each lane. In CuTe's layouts, the first mode is the fastest."""
    package = importlib.util.find_spec("cutlass_library")
    if package is None:
        pytest.skip("CUTLASS is not installed; pip install --no-deps nvidia-cutlass")
    text = Path(package.origin).with_name("source").joinpath("include/cute/atom", header).read_text()
    layout = re.search(rf"_Traits<{traits}>\s*\{{.*?using {member} = (.*?);", text, re.DOTALL)[1]
    if "<" not in layout:
        layout = re.search(rf"using {layout}\s*= (.*?);", text, re.DOTALL)[1]
    shape, strides = np.array(re.findall(r"\b_(\d+)", layout), int).reshape(2, -1)
    positions = strides @ np.unravel_index(np.arange(shape.prod()), shape, order="F")
    return positions.reshape(-1, 32).T


@pytest.mark.parametrize(("traits", "per_word"), [("16x8x16_F16F16F16F16", 2), ("16x8x8_F32TF32TF32F32", 1)])
def test_fragments_agree_with_cutlass(traits, per_word):
    a, b, c = (cutlass_layout("mma_traits_sm80.hpp", f"SM80_{traits}_TN", f"{each}Layout") for each in "ABC")
    for (lane, value), position in np.ndenumerate(a):
        row, word = fragments.a_position(lane, value // per_word)
        assert position == row + 16 * (word * per_word + value % per_word)
    for (lane, value), position in np.ndenumerate(b):
        word, column = fragments.b_position(lane, value // per_word)
        assert position == column + 8 * (word * per_word + value % per_word)
    for (lane, value), position in np.ndenumerate(c):
        row, column = fragments.c_position(lane, value)
        assert position == row + 16 * column


def test_the_shallow_f16_product_takes_half_of_each_fragment_in_cutlass():
    for member, count in (("ALayout", 4), ("BLayout", 2)):
        shallow, deep = (
            cutlass_layout("mma_traits_sm80.hpp", f"SM80_16x8x{depth}_F16F16F16F16_TN", member)
            for depth in (8, 16)
        )
        np.testing.assert_array_equal(shallow, deep[:, :count])


@MATRIX_LOADS
def test_load_matrices_agrees_with_cutlass(count, transposed):
    traits = f"SM75_U16x{2 * count}_LDSM_T" if transposed else f"SM75_U32x{count}_LDSM_N"
    bits = cutlass_layout("copy_traits_sm75.hpp", traits, "DstLayout")
    np.testing.assert_array_equal(matrix_load(count, transposed).run(), bits[:, ::16] // 16)


@FORMS
@pytest.mark.parametrize("nbytes", [4, 8, 16])
def test_a_copy_fills_with_zeros(nbytes, architectures):
    def body(code, result, source):
        lane, shared = code.thread(), code.shared(DType.uint8, 64 * nbytes)
        first, second = (lane * nbytes + half * 32 * nbytes for half in range(2))
        instructions.copy_async(shared + first, source + first, nbytes, lane % (nbytes + 1))
        instructions.copy_async(shared + second, source + first * 2, nbytes, lane < 16)
        instructions.commit_copies(code)
        instructions.wait_copies(code, 0)
        for place in (first, second):
            (result + place).store((shared + place).load(nbytes))

    source = (np.arange(32 * nbytes) % 200 + 1).astype(np.uint8).reshape(32, nbytes)
    kernel = Planted(body, np.ones((64, nbytes), np.uint8), source, threads=32, architectures=architectures)
    partial = np.where(np.arange(nbytes) < np.arange(32)[:, None] % (nbytes + 1), source, 0)
    np.testing.assert_array_equal(kernel.run(), np.vstack([partial, source[::2], 0 * source[::2]]))
    assert assembled(kernel, f"sm_{architectures[0]}")


def copying(then, threads=32):
    """Each thread starts three copies of a word, of which the first two are a group each."""

    def body(code, result, source):
        thread, shared = code.thread(), code.shared(DType.int32, 3 * threads)
        for group in range(3):
            instructions.copy_async(shared + thread * 3 + group, source + group, 4)
            if group < 2:
                instructions.commit_copies(code)
        (result + thread * 3).store(then(code, shared).load(3))

    return Planted(body, np.zeros((threads, 3), np.int32), np.array([5, 6, 7], np.int32), threads=threads)


@pytest.mark.parametrize(("pending", "landed"), [(2, [-1, -1, -1]), (1, [5, -1, -1]), (0, [5, 6, -1])])
def test_a_copy_lands_only_at_the_wait_for_its_group(pending, landed):
    def then(code, shared):
        instructions.wait_copies(code, pending)
        return shared + code.thread() * 3

    assert copying(then).run(blocks=2).tolist() == [landed] * 32


@pytest.mark.parametrize(
    ("order", "partner", "races"),
    [
        ("wait barrier", 32, False),
        ("barrier wait", 32, True),
        ("wait warp", 1, False),
        ("warp wait", 1, True),
        ("wait warp", 32, True),
    ],
)
def test_others_see_a_copy_only_if_they_synchronize_after_its_wait(order, partner, races):
    def then(code, shared):
        steps = {
            "wait": lambda: instructions.wait_copies(code, 0),
            "warp": lambda: instructions.sync_warp(code),
        }
        for step in order.split():
            steps.get(step, code.barrier)()
        return shared + (code.thread() ^ partner) * 3

    if races:
        with pytest.raises(devir.Error, match="a barrier is missing"):
            copying(then, threads=64).run()
    else:
        assert copying(then, threads=64).run().tolist() == [[5, 6, -1]] * 64


def by_halves(code, shared, _):
    words = joined([code.constant(0, DType.int32)] * 2)
    for condition in (code.thread() < 16, code.thread() >= 16):
        with code.when(condition):
            instructions.mma(
                words.shuffle(words, range(4)),
                words,
                code.constant(0, DType.float32).spread(4),
                DType.float16,
            )


def never_waiting(code, shared, source):
    with code.loop(0, 1000):
        instructions.copy_async(shared + code.thread() * 4, source)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (by_halves, "thread 16: it reached a warp-wide instruction, while others wait at another"),
        (never_waiting, "a wait is missing"),
        (lambda code, shared, source: instructions.load_matrices(shared + 1, 4), "misaligned"),
        (lambda code, shared, source: instructions.load_matrices(source, 4), "wrong kind of memory"),
        (lambda code, shared, source: instructions.copy_async(shared, source + 1), "misaligned"),
        (lambda code, shared, source: instructions.copy_async(shared, source + 8), "out of bounds"),
        (
            lambda code, shared, source: instructions.copy_async(shared, source, 4, code.integer(5)),
            "to read 5",
        ),
        (lambda code, shared, source: code.intrinsic("membar.gl", None), "has no nvvm.membar.gl"),
        (
            lambda code, shared, source: shared.store(source.load(4, code.lane_numbers(4) < 2)),
            "no llvm.intr.masked",
        ),
    ],
)
def test_misuse(body, message):
    arrays = [np.zeros(8, np.int32)] * 2
    kernel = Planted(
        lambda code, _, source: body(code, code.shared(DType.int32, 128), source), *arrays, threads=32
    )
    with pytest.raises(devir.Error, match=message):
        kernel.run()


@FORMS
@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16], ids=str)
def test_pack_rounds_to_nearest_even(dtype, architectures):
    def body(code, result, source):
        words = instructions.pack((source + code.thread() * 4).load(4), dtype)
        (result + code.thread() * 4).store(instructions.from_words(words, dtype))

    source = np.random.default_rng(0).normal(size=1024).astype(np.float32)
    source[:9] = np.nan, np.inf, -np.inf, 3.4e38, 1e-40, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11
    kernel = Planted(body, np.zeros(1024, dtype.numpy), source, architectures=architectures)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(kernel.run().astype("f4"), source.astype(dtype.numpy).astype("f4"))
    assert len(re.findall(r"cvt\.rn\.b?f16x2\.f32", kernel.code.ptx[0])) == (
        2 if architectures == (80,) else 0
    )


def test_exp2_maximum_and_shuffle():
    def body(code, result, source):
        lane = code.thread()
        result[lane] = instructions.exp2(
            instructions.maximum(instructions.shuffle(source[lane], 31 - lane), source[0])
        )

    source = np.array([-130, np.nan, np.inf, -np.inf, *np.linspace(-20, 20, 28)], np.float32)
    kernel = Planted(body, np.zeros_like(source), source, threads=32)
    np.testing.assert_allclose(kernel.run()[::-1], [0, 0, np.inf, 0, *np.exp2(source[4:])], rtol=2e-7)
    (ptx,) = kernel.code.ptx
    assert "ex2.approx.ftz.f32" in ptx and "max.f32" in ptx and assembled(kernel, "sm_75")


@FORMS
@pytest.mark.parametrize("width", [1, 4])
def test_a_kernel_that_is_compiled_twice_anyway_rounds_to_bfloat16_in_pairs(width, architectures):
    def body(code, result, source):
        instructions.commit_copies(code)
        (result + code.thread() * width).store((source + code.thread() * width).load(width))

    source = np.random.default_rng(0).normal(size=256 * width).astype(np.float32)
    expected = source.astype(DType.bfloat16.numpy)
    kernel = Planted(body, np.zeros_like(expected), source, architectures=architectures)
    np.testing.assert_array_equal(kernel.run(), expected)
    assert kernel.code.ptx[0].count("cvt.rn.bf16x2.f32") == (-(-width // 2) if architectures == (80,) else 0)
