"""Each import rule, and PyTorch's decompositions, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support.eager import assert_same, check, imported


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


SPECIAL = torch.tensor([0.0, -0.0, 1.5, -2.5, math.inf, -math.inf, math.nan, 1e-20])
INTEGERS = torch.tensor([7, -7, 3, -3, 1, 2**53 + 1, -1, 100])
ROWS = torch.tensor([[2, 0], [1, 3]])


def test_arithmetic():
    def model(x, n):
        return [
            [x + n, x - 2, 2 - x, x * n, n * 2.5, n / 2, 3 / x, -x, x.abs(), x % 2, n % -3, n.fmod(4)],
            [torch.add(x, n, alpha=2), torch.sub(n, n.flip(0), alpha=3), torch.rsub(x, 1, alpha=0.5)],
            [torch.div(a, -2, rounding_mode=mode) for a in (x, n) for mode in ("floor", "trunc", None)],
            [x**exponent for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)],
            [n**2, 2**x, n.square(), x.sign(), n.sign(), x.round(decimals=1), x.reciprocal(), n // 2],
            [x.clamp(-1, 1), n.clamp(max=2.5), x.clamp(min=n), torch.max(x, -x), x.relu(), F.silu(x)],
            [x.fmax(n), x.fmin(x.flip(0)), torch.bucketize(x, torch.tensor([-1.0, 0, 1.5]), right=True)],
            [x.isnan(), x.isinf(), n.isinf(), x > n, n == 7, x.logical_and(n), ~n, n & 5, (n > 0) | (x > 0)],
            [torch.where(n > 0, x, 2), torch.where(n > 0, 1, 2.5), x.masked_fill(n < 0, -math.inf)],
            [x.bool(), n.to(torch.uint8), n.type_as(x), F.gelu(x[:4], approximate="tanh"), n.sqrt()],
        ]

    check(model, SPECIAL, INTEGERS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_operands_are_rounded_as_in_eager(dtype):
    def model(x, n, wide):
        return (
            x * n,
            n * x,
            x + n,
            x / n,
            x * wide,
            wide * x,
            x / wide,
            x + wide,
            x * 0.1,
            x + 0.1,
            x - 1001.3,
        )

    check(
        model, floats(256, dtype=dtype), torch.arange(256) * 13 + 2049, torch.tensor(1.2345), rtol=0, atol=0
    )


def test_integers_follow_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        check(lambda n: (n / 3, n * 0.1, n.sqrt(), n + 0.1), INTEGERS, rtol=1e-15, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_reductions():
    def model(x, n, ties):
        return [
            [
                x.sum(),
                x.sum((0, -1), keepdim=True),
                n.sum(dtype=torch.int8),
                x.mean(1),
                x.prod(0),
                (x > 0).sum(),
            ],
            [x.amax(1), x.min(), x.max(1), x.min(-1, keepdim=True), x.argmax(), x.argmin(keepdim=True)],
            [ties.argmax(1), ties.argmin(1), ties.max(1), x[0, 0, 0].sum(0), x[0, 0, 0].argmax()],
            [
                x.any(),
                (x > 0).all(1),
                x[:0].all(),
                x.var(),
                x.std(1, correction=0),
                torch.var_mean(x, (0, 2)),
            ],
            [x.norm(dim=1), x.logsumexp(-1), x.cumsum(1)],
            [torch.cdist(x, x + 1, p) for p in (0, 1, 2, 2.5, math.inf)],
        ]

    check(model, floats(2, 3, 4), INTEGERS, torch.tensor([[1, 3, 3, 1], [0, math.nan, 5, math.nan]]))


def views(x):
    return [
        [x.view(-1, 6), x.flatten(1), x.unflatten(2, (2, -1)), x[None, ..., None], x[:, :1].squeeze(1)],
        [x.permute(2, 0, 1), x.mT, x[0].T, x.movedim(0, 2), x.flip(0, 2), x[:, :1].expand(2, -1, 5, -1)],
        [
            x[-1],
            x[:, 1:, ::2],
            x[..., -100:100],
            x.narrow(2, -3, 2),
            x.split(4, 2),
            x.chunk(2, 1),
            x.unbind(1),
        ],
        [torch.cat([x, x.long(), torch.empty(0)], -2), torch.stack([x, x + 1], -1), x.repeat(2, 2, 1, 3)],
        [F.pad(x, (1, 2, -1, 3), value=7), x.roll((2, -5), (1, 2)), x.roll(1, 0), x.repeat_interleave(2, 1)],
        [x.tril(), x.triu(1), x.unfold(2, 3, 2), x.diagonal(1, 1, 2), F.pad(x, (2, 1), mode="reflect")],
        [x.select_scatter(x[:, 0] * 2, 1, -1), x.slice_scatter(x[..., 1:5:3] * 2, 2, 1, 5, 3)],
        [x.slice_scatter(x[..., -2:] * 2, 2, -2), x[:, ROWS], x[..., ROWS - 4], x[:, ROWS, None, ROWS[0]]],
        [x.index_select(2, ROWS[1]), x.gather(2, ROWS[None]), x.take(ROWS)],
    ]


def test_views_and_indexing():
    check(views, floats(3, 4, 6))


def test_views_of_a_symbolic_size():
    run = imported(views, floats(3, 4, 6), dynamic_shapes=({0: Dim.DYNAMIC},))
    for rows in (2, 5):
        assert_same(run(floats(rows, 4, 6)), views(floats(rows, 4, 6)))


def test_factories():
    def model(x):
        return [
            [torch.zeros(2, 3), torch.ones(2, dtype=torch.bool), torch.full((2,), 2.5), torch.eye(2, 3)],
            [
                torch.arange(5),
                torch.arange(1, 0, -0.3),
                torch.arange(2**53, 2**53 + 3),
                torch.linspace(0, 1, 7),
            ],
            [
                x.new_ones(2),
                x.new_full((1,), 3),
                torch.full_like(x, 2, dtype=torch.int8),
                torch.tensor([1, 2]),
            ],
            [F.one_hot(ROWS, 5), F.embedding(ROWS, x), (x + 1).as_strided((2, 2), (1, 2), 1)],
        ]

    check(model, floats(4, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms(dtype):
    def model(x, w, b):
        return [
            [
                F.layer_norm(x, (4,), w, b),
                F.layer_norm(x, (4, 4)),
                F.rms_norm(x, (4,), w),
                F.group_norm(x, 2, w, b),
            ],
            [
                F.batch_norm(x, b, w.abs(), w, b),
                F.batch_norm(x.float(), None, None, training=True),
                F.instance_norm(x),
            ],
            [x.softmax(1), x.softmax(-1, dtype=torch.float32), x.log_softmax(0)],
        ]

    check(model, floats(3, 4, 4, dtype=dtype), floats(4, dtype=dtype), floats(5, dtype=dtype)[1:])


def test_products():
    def model(a, b, v):
        return [
            [a @ b, a[0] @ v, v @ b, v @ v, F.linear(a, b.T, b[0]), F.linear(v, b.T), torch.outer(v, v)],
            [torch.addmm(b[0], a[0], b, beta=2, alpha=3), torch.addmm(b[0] * math.nan, a[0], b, beta=0)],
            [
                torch.einsum("bij,jk->kbi", a, b),
                torch.baddbmm(a[..., :3], a, a.mT),
                torch.addbmm(v[:3], a, a.mT),
            ],
            [
                F.bilinear(a, a[..., :3], a.mT, v[:2]),
                torch.searchsorted(torch.arange(6).view(2, 3), a[:, 0] * 3),
            ],
        ]

    check(model, floats(2, 3, 4), floats(4, 5), floats(4))


def test_attention_stays_whole():
    def model(q, k, v, mask):
        attend = F.scaled_dot_product_attention
        return [
            attend(q[:, :2], k, v, mask[0, 0] > 0),
            attend(q, k, v, is_causal=True, scale=0.3, enable_gqa=True),
            attend(q, k, v, mask, enable_gqa=True),
            attend(q, k, v, mask[:, :1], enable_gqa=True),
        ]

    inputs = floats(2, 6, 3, 4), floats(2, 2, 5, 4), floats(2, 2, 5, 7), floats(2, 6, 3, 5)
    run = imported(model, *inputs)
    assert_same(run(*inputs), model(*inputs))
    assert str(run.module).count('"devir.attention"') == 4


def test_ops_without_a_rule_are_decomposed():
    def model(x):
        return [
            [
                F.leaky_relu(x),
                F.softplus(x),
                F.hardswish(x),
                F.elu(x),
                F.normalize(x),
                F.glu(x),
                x.lerp(-x, 0.3),
            ],
            [F.mse_loss(x, -x), F.pixel_shuffle(x, 2), F.interpolate(x, scale_factor=2), x.nan_to_num()],
            [F.logsigmoid(x), x.aminmax(), F.cross_entropy(x[0, :, 0], ROWS.flatten() % 2)],
        ]

    check(model, floats(1, 4, 3, 2))


def test_a_decomposed_program_gives_the_same():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16).eval()
    x = floats(3, 2, 8)
    program = torch.export.export(layer, (x,)).run_decompositions()
    assert_same(imported(program)(x), layer(x))


def test_functions_and_bits():
    def model(x, n):
        names = [
            "acos",
            "asinh",
            "atan",
            "cosh",
            "erfc",
            "exp2",
            "expm1",
            "log2",
            "log10",
            "signbit",
            "sinh",
            "tan",
        ]
        return [
            [getattr(x, name)() for name in names],
            [x.atan2(x.flip(0)), x.copysign(-1), x.hypot(x.roll(2)), n << 3, n >> 1, x.view(torch.int32)],
        ]

    check(model, SPECIAL, INTEGERS)


def windows(x, w):
    return [
        [F.conv2d(x, w, w[:, 0, 0, 0], 2, (1, 2), (2, 1), 2), F.conv2d(x[0, :2], w, padding="same")],
        [
            F.conv1d(x[:, :2, 0], w[:, :, 0]),
            F.conv_transpose2d(x, w, None, (2, 3), (3, 0), (1, 2), 2, (2, 1)),
        ],
        [
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x.round(), 2, 2, 1, (1, 2), True, True),
            F.max_pool1d(x[0], 2),
        ],
        [F.adaptive_max_pool2d(x, (5, 3), return_indices=True)],
        [F.avg_pool2d(x, 3, 2, 1, ceil, padded) for ceil in (False, True) for padded in (False, True)],
        [
            F.avg_pool3d(x, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (5, 3)),
        ],
    ]


def test_convolution_and_pooling():
    check(windows, floats(2, 4, 8, 9), floats(4, 2, 3, 3))


def test_windows_over_a_symbolic_size():
    weight = floats(4, 2, 3, 3)
    run = imported(windows, floats(2, 4, 8, 9), weight, dynamic_shapes=({2: Dim.DYNAMIC}, None))
    assert_same(run(floats(2, 4, 14, 9), weight), windows(floats(2, 4, 14, 9), weight))


def test_scans_and_sorting():
    def model(x, special):
        return [
            [
                x.cumprod(0),
                (x > 0).cumsum(-1),
                x.round().cummax(1),
                special.cummin(0),
                x.median(),
                x.median(1),
            ],
            [x.sort(0), special.sort(descending=True, stable=True), x.argsort(), x.topk(2), x.kthvalue(2, 0)],
            [special.median(0)],
        ]

    check(model, floats(3, 4), SPECIAL)


def test_scatter():
    def model(x, new):
        repeated = ROWS // 2
        y = x.clone()
        y[ROWS[0], :, -ROWS[1]] = new[0, 0]
        y[:, x[0] > 0] = 5
        return [
            [y, x.index_put((repeated,), new[0], accumulate=True), x.scatter(1, ROWS[None], 2.5)],
            [
                x.scatter_add(0, repeated[None], new),
                x.masked_scatter(x > 0, new),
                x.put(-ROWS, new[0, :2, :2]),
            ],
            [
                x.scatter_reduce(2, repeated[None], new, how, include_self=keeps_old)
                for how in ("sum", "prod", "mean", "amax", "amin")
                for keeps_old in (False, True)
            ],
            [x.index_add(0, repeated[1], new[:2], alpha=2), x.index_copy(1, ROWS[0], new[:, :2])],
            [x.index_fill(2, ROWS[1], 3), x.diagonal_scatter(new[0, :, :3], -1, 2, 0)],
        ]

    check(model, floats(4, 4, 4), floats(5, 4, 4)[1:])
