"""Kinds of results that compilers get wrong, each against eager PyTorch."""

import contextlib
import itertools
import operator
from math import inf, nan

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import devir

AWKWARD = [0.0, -0.0, 1.5, -2.0, inf, -inf, nan]


@pytest.fixture(params=["cpu", "cuda"])
def compiled(request):
    on_gpu = request.param == "cuda"
    with devir.emulate_cuda() if on_gpu else contextlib.nullcontext():
        yield lambda model, *example, **options: devir.compile(
            model, example, device="cuda" if on_gpu else None, **options
        )


def assert_identical(results, expected):
    """Also in dtype, NaN and the sign of zero."""
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
    for at, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        assert torch.equal(got.signbit() & (got == 0), wanted.signbit() & (wanted == 0)), at


def check(compiled, model, *inputs):
    assert_identical(compiled(model, *inputs)(*inputs), model(*inputs))


def test_promotion_with_scalars_and_rank_0_tensors(compiled):
    def model(tensors, rank_0):
        others = [True, 3, 2.5, *rank_0]
        return [x * y for x in tensors for y in others] + [y + x for x in rank_0 for y in others]

    tensors = [torch.tensor([0, 1, 101]).to(dtype) for dtype in (torch.bool, torch.int8, torch.bfloat16)]
    check(compiled, model, tensors, [torch.tensor(7), torch.tensor(0.1, dtype=torch.float64)])


def test_unsigned_bytes_widen_without_a_sign(compiled):
    def model(u, s):
        return [u + s, u.float(), u.long(), u.sum(), u > s, u // 3, u >> 1, u.amax(), u + u, -u, u.cumsum(0)]

    check(
        compiled, model, torch.tensor([255, 128, 1], dtype=torch.uint8), torch.tensor([-1, 127, -128]).char()
    )


def test_int64_beyond_float64s_integers(compiled):
    def model(x):
        big = 2**53 + 1
        exact = [x + 1, x * 3, x // 3, x % 10, x**2, x == big, x.clamp(max=big), x.sum(), x.cumsum(0)]
        made = [torch.full_like(x, big), torch.arange(big, big + 3), x.masked_fill(x < 0, big)]
        return [
            *exact,
            *made,
            x.amax(),
            x.argmin(),
            x.sort()[0],
            x[None] @ x,
            x.div(7, rounding_mode="trunc"),
        ]

    check(compiled, model, torch.tensor([2**53 + 1, 2**53, -(2**62) - 1, -(2**62) - 2]))


DIVISIONS = [operator.floordiv, operator.mod, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")]


def test_integer_division_of_negatives(compiled):
    def model(a, b):
        return [divide(a, each) for divide in DIVISIONS for each in (b, -2)]

    check(compiled, model, torch.tensor([[7], [-7], [0], [-8]]), torch.tensor([2, -2, 1, -1, 9]))


@pytest.mark.parametrize("divide", DIVISIONS)
def test_integer_division_by_zero_is_an_error(compiled, divide):
    x = torch.tensor([3, 0])
    program = compiled(lambda x: divide(x, x), x)
    with pytest.raises(devir.Error, match=r"test_semantics\.py:\d+.*division by zero"):
        program(x)
    assert_identical([program(x + 1)], [divide(x + 1, x + 1)])


@pytest.mark.parametrize("folded", [False, True], ids=["computed", "folded"])
def test_nan_infinity_and_negative_zero(compiled, folded):
    def model(x):
        x = torch.tensor(AWKWARD) if folded else x
        identities = [x * 0, x + 0.0, x - 0.0, 0 - x, x - x, x / x, x * 1, -x, 1 / x, x**2, x == x, x.relu()]
        rows = torch.stack([x, x.nan_to_num(-inf), x.nan_to_num(-inf, -inf).clamp(max=0), x * 0 - inf])
        ones = rows[:, 4:].nan_to_num(nan, inf, -inf)
        extremes = [
            x.maximum(x.flip(0) + 1),
            x.clamp(-1, 1),
            rows[:2].amax(1),
            rows.argmax(1),
            x[2:].sort()[0],
        ]
        return [*identities, *extremes, ones.softmax(1), rows[2, 3:].softmax(0), rows[2, 3:].log_softmax(0)]

    check(compiled, model, torch.tensor(AWKWARD))


@pytest.mark.parametrize("depth", [8, 520, Dim("depth")], ids=["small", "large", "symbolic"])
def test_attention_with_fully_masked_rows(compiled, depth):
    def model(q, mask):
        added = torch.zeros(mask.shape).masked_fill(~mask, -inf)
        return [F.scaled_dot_product_attention(q, q, q, each) for each in (mask, added)]

    torch.manual_seed(0)
    is_static, mask = isinstance(depth, int), torch.ones(3, 3).tril(-1).bool()
    q = torch.randn(1, 2, 3, depth if is_static else 5)
    shapes = None if is_static else ({3: depth}, None)
    results = compiled(model, q if is_static else q[..., :4].clone(), mask, dynamic_shapes=shapes)(q, mask)
    torch.testing.assert_close(results, model(q, mask))
    assert not results[0][:, :, 0].any()


@pytest.mark.parametrize("static", [False, True], ids=["symbolic", "static"])
def test_empty_tensors(compiled, static):
    def model(x):
        reduced = [x.sum(), x.prod(0), x.mean(0), x.amax(1), (x > 0).all(), (x > 0).any(), x.softmax(0)]
        return [*reduced, x.T @ x, x @ x.T, x.cumsum(0), x.sort(0)[0], torch.cat([x, x.sum(0)[None]])]

    empty = torch.ones(0, 3)
    options = {} if static else {"dynamic_shapes": ({0: Dim("rows", min=0)},)}
    assert_identical(compiled(model, empty if static else torch.ones(4, 3), **options)(empty), model(empty))


def test_sizes_used_as_values(compiled):
    def model(x):
        n = x.shape[0]
        return [
            x * n,
            x / n,
            x + n // 2,
            x * n**0.5,
            x * (1 / n),
            torch.arange(n) % (n - 1),
            x.new_full([2], n),
        ]

    program = compiled(model, torch.ones(4), dynamic_shapes=({0: Dim("n", min=3)},))
    for x in (torch.arange(3.0), torch.arange(11.0)):
        assert_identical(program(x), model(x))


def test_inputs_with_other_strides_and_offsets(compiled):
    def model(x):
        return [x + 1, x.reshape(-1), x.sum(0), x @ x.T]

    base = torch.arange(100.0).reshape(10, 10)
    layouts = [
        base[:3, :4].clone(),
        base[2:5, 3:7],
        base.T[1:4, :4],
        base[::4, ::3],
        base[5, :4].expand(3, 4),
    ]
    for example, x in itertools.product([compiled(model, layouts[0]), compiled(model, layouts[2])], layouts):
        assert_identical(example(x), model(x))


def test_a_stated_offset_into_an_inputs_storage_is_refused():
    x = torch.arange(9.0)[2:]
    with pytest.raises(devir.Error, match=r"test_semantics\.py.*as_strided depends on where an input lies"):
        devir.compile(lambda x: x.as_strided((2,), (2,), 1), (x,))
    assert devir.compile(lambda x: x.clone().as_strided((2,), (2,), 1), (x,))(x).tolist() == [3, 5]


INDEXING = {
    "index": lambda x, i: x[i],
    "rank 0": lambda x, i: x[i[1]],
    "two indices": lambda x, i: x[i * 0, i],
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, i[None], 7.0),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "bag": lambda x, i: F.embedding_bag(i[None], x),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_is_an_error(compiled, name):
    x, good = torch.arange(9.0).reshape(3, 3), torch.tensor([0, 2])
    program = compiled(INDEXING[name], x, good)
    for bad in (3, -4, 2**32, -(2**63)):
        with pytest.raises(devir.Error, match=r"test_semantics\.py:\d+.*index out of range"):
            program(x, torch.tensor([0, bad]))
    assert_identical([program(x, good)], [INDEXING[name](x, good)])


def test_a_size_outside_its_range_is_an_error_that_names_it(compiled):
    program = compiled(torch.nn.ReLU(), torch.ones(4), dynamic_shapes=({0: Dim("batch", min=3, max=8)},))
    for size in (2, 9):
        with pytest.raises(devir.Error, match=f"batch.*{size}|{size}.*batch"):
            program(torch.ones(size))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_results_are_rounded_where_eager_rounds(compiled, dtype):
    def model(x, w, bias, a, b):
        images, kernel = x[:, :, None], w[:, :, None]
        products = [F.linear(x, w, bias), torch.addmm(bias, x, w.T), F.conv1d(images, kernel, bias)]
        return [*products, torch.cat([a.div(each, rounding_mode="trunc") for each in (b, b.repeat(2))])]

    # The product, 4096 + 1, does not fit. Rounding takes the quotient up to a whole number.
    values = [[64, 1]], [[64, 1]], [-4096], [1], [0.1001 if dtype is torch.bfloat16 else 0.10004]
    inputs = [torch.tensor(each, dtype=dtype) for each in values]
    *products, quotient = compiled(model, *inputs)(*inputs)
    assert [product.item() for product in products] == [1, 1, 1]
    assert_identical([quotient], model(*inputs)[-1:])


def test_numbers_read_with_item_are_operands(compiled):
    def model(x, counts):
        peak, count, any_set = x.max().item(), counts.sum().item(), counts.bool().any().item()
        return (
            x / peak,
            x.clamp(max=peak / 2) + (count // 2 + x.shape[0]),
            counts * count,
            counts > peak,
            x.masked_fill(x < 0, count / 4),
            torch.full((2,), peak),
            x.half() * torch.sym_max(peak, 1.5) * any_set,
            torch.nn.functional.leaky_relu(x, peak),
        )

    program = compiled(model, torch.ones(3), torch.ones(3, dtype=torch.int32))
    for x, counts in (([1.0, -2, 4], [1, 5, 3]), ([-1.0, -2, -8], [0, 0, 0])):
        inputs = torch.tensor(x), torch.tensor(counts, dtype=torch.int32)
        assert_identical(program(*inputs), model(*inputs))


def test_an_assertion_on_a_number_that_was_read_is_checked(compiled):
    def model(x, lengths):
        torch._check(lengths.max().item() <= x.shape[0])
        return x + 1

    program = compiled(model, torch.ones(3), torch.tensor([1, 2]))
    assert program(torch.ones(3), torch.tensor([3, 2])).tolist() == [2, 2, 2]
    with pytest.raises(devir.Error, match="the model asserts"):
        program(torch.ones(3), torch.tensor([4, 2]))


def test_an_asserted_value_is_not_taken_on_trust(compiled):
    def model(x, count):
        torch._check((times := count.item()) == 3)
        return x * times

    program = compiled(model, torch.ones(2), torch.tensor(3))
    assert program(torch.ones(2), torch.tensor(3)).tolist() == [3, 3]
    with pytest.raises(devir.Error, match="the model asserts"):
        program(torch.ones(2), torch.tensor(4))


def test_the_first_or_last_row_of_a_dynamic_size_broadcasts(compiled):
    def model(x):
        return x + x[:1], x[-1:].expand_as(x) * 2, torch.where(x[:1] > 1, x, x[-1:] * 3), x[1:2].squeeze(0)

    program = compiled(model, torch.ones(4, 3), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for rows in (3, 5):
        x = torch.arange(rows * 3.0).reshape(rows, 3)
        assert_identical(program(x), model(x))
