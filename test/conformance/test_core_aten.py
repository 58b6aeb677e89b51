"""Every op of the Core ATen set is compiled, or is of a kind that is refused on purpose."""

import pytest
import torch
from torch.nn import functional as F

import devir
from devir.frontend.graph.decompositions import definitions
from devir.frontend.rules import registry

from support.eager import check

aten = torch.ops.aten

REFUSED = {
    aten.rand.default: ("random numbers", lambda x: torch.rand(2)),
    aten.randn.default: ("random numbers", lambda x: torch.randn(2)),
    aten.randperm.default: ("random numbers", lambda x: torch.randperm(2)),
    aten.nonzero.default: ("depends on data", aten.nonzero.default),
    aten._fft_r2c.default: ("complex numbers", lambda x: aten._fft_r2c(x, [0], 0, True)),
    aten._fft_c2r.default: ("complex numbers", lambda x: aten._fft_c2r(torch.complex(x, x), [0], 0, 6)),
}
# Tracing answers these, or replaces them by a pure op.
TRACED_AWAY = {"sym_size", "sym_numel", "sym_stride", "sym_storage_offset", "sym_is_contiguous", "resize_"}
TRACED_AWAY.add("_local_scalar_dense")  # Its number becomes a rank-0 tensor.


def core_ops():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if (
            namespace == "aten"
            and torch.Tag.core in (op := getattr(getattr(aten, packet), overload or "default")).tags
        ):
            yield op


def layer_norm_backward(x):
    _, mean, scale = aten.native_layer_norm(x, [6], x[0, 0, 0], x[0, 0, 1], 1e-5)
    return aten.native_layer_norm_backward(x.cos(), x, [6], mean, scale, x[0, 0, 0], x[0, 0, 1], [True] * 3)


def group_norm_backward(x):
    weight = x[0, :, 0, 0].clone()
    _, mean, scale = aten.native_group_norm(x, weight, weight, 2, 4, 30, 2, 1e-5)
    return aten.native_group_norm_backward(x.cos(), x, mean, scale, weight, 2, 4, 30, 2, [True] * 3)


def max_pool_backward(x):
    y, places = aten.max_pool2d_with_indices(x, [3, 3], [2, 2], [1, 1])
    return aten.max_pool2d_with_indices_backward(y, x, [3, 3], [2, 2], [1, 1], [1, 1], False, places)


# A call of each op that has no rule of its own, on a tensor of the shape [2, 4, 5, 6].
DECOMPOSED = {
    "col2im": lambda x: aten.col2im(x.flatten(2), [6, 7], [2, 2], [1, 1], [0, 0], [1, 1]),
    "elu": aten.elu,
    "embedding_dense_backward": lambda x: aten.embedding_dense_backward(
        x[0, 0], torch.arange(5) % 3, 4, 1, True
    ),
    "grid_sampler_2d": lambda x: aten.grid_sampler_2d(x, x[..., :2], 0, 0, False),
    "leaky_relu": aten.leaky_relu,
    "max_pool2d_with_indices_backward": max_pool_backward,
    "native_group_norm_backward": group_norm_backward,
    "native_layer_norm_backward": layer_norm_backward,
    "_native_batch_norm_legit": lambda x: aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5),
    "reflection_pad1d": lambda x: aten.reflection_pad1d(x[0], [1, 2]),
    "reflection_pad2d": lambda x: aten.reflection_pad2d(x, [1, 2, 2, 0]),
    "reflection_pad3d": lambda x: aten.reflection_pad3d(x, [1, 2, 2, 0, 1, 1]),
    "replication_pad2d": lambda x: aten.replication_pad2d(x, [1, 2, 2, 0]),
    "replication_pad3d": lambda x: aten.replication_pad3d(x, [1, 2, 2, 0, 1, 1]),
    "upsample_bilinear2d": lambda x: aten.upsample_bilinear2d(x, [7, 4], False, None),
    "upsample_nearest2d": lambda x: aten.upsample_nearest2d(x, [7, 4], None),
    "var": lambda x: aten.var.dim(x, [1]),
}


def images():
    return torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))


def test_each_op_has_a_rule_or_a_decomposition_or_is_refused():
    ops = list(core_ops())
    assert len(ops) > 150
    for op in ops:
        is_decomposed = op._opname in DECOMPOSED and definitions(op)
        assert registry.find(op) or is_decomposed or op in REFUSED or op._opname in TRACED_AWAY, op


@pytest.mark.parametrize("name", DECOMPOSED)
def test_a_decomposition_reaches_our_ops(name):
    check(DECOMPOSED[name], images())


@pytest.mark.parametrize("op", REFUSED, ids=str)
def test_a_refusal_has_its_kind_and_a_line(op):
    kind, model = REFUSED[op]
    with pytest.raises(devir.Error, match=rf"test_core_aten\.py:\d+.*aten\..*{kind}"):
        devir.compile(lambda x: model(x), (torch.ones(4),))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"),
    [([1, 1], [1, 0], [1, 2], 1), ([2, 3], [1, 2], [1, 1], 2), ([2, 1], [0, 1], [2, 2], 4)],
)
def test_convolution_and_its_gradients(stride, padding, dilation, groups, transposed):
    def model(x, weight):
        settings = stride, padding, dilation, transposed, [transposed * (stride[0] - 1), 0], groups
        y = aten.convolution(x, weight, None, *settings)
        return y, aten.convolution_backward(y.cos(), x, weight, [4], *settings, [True] * 3)

    check(model, images(), images().reshape(4, 10, 3, 2)[:, : 4 // groups], atol=1e-4, rtol=1e-5)


def test_gradients_of_average_pooling():
    def model(x):
        settings = [([2, 2], [], [0, 0], False, True, None), ([3, 2], [2, 1], [1, 1], True, False, None)]
        fixed = [aten.avg_pool2d_backward(aten.avg_pool2d(x, *each), x, *each) for each in settings]
        pooled = [F.adaptive_avg_pool2d(x, size) for size in [(1, 1), (3, 4), (7, 6)]]
        return fixed, [aten._adaptive_avg_pool2d_backward(y, x) for y in pooled]

    check(model, images())
