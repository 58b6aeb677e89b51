"""The GPU's attention kernels, in graphs that are traced on the meta device and run on the CPU."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from devir.frontend.dynamo.attention import restore_attention

aten = torch.ops.aten


def flash(q, k, v, bias):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.5)[0]


def efficient(q, k, v, bias):
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, scale=0.5)[0]


def cudnn(q, k, v, bias):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, scale=0.5)[0]


def restored(kernel, inputs):
    module = make_fx(kernel)(*(each.to("meta") for each in inputs))
    restore_attention(module.graph)
    module.recompile()
    return module


@pytest.mark.parametrize("kernel", [flash, efficient, cudnn])
def test_a_kernel_becomes_attention_again(kernel):
    q, k, v, bias = inputs = torch.randn(4, 1, 2, 8, 8)
    mask = {"is_causal": True} if kernel is flash else {"attn_mask": bias}
    assert_close(restored(kernel, inputs)(*inputs), scaled_dot_product_attention(q, k, v, scale=0.5, **mask))


def test_a_triangle_that_starts_from_the_last_key_stays():
    keys = torch.randn(1, 2, 8, 8)
    assert "flash" in restored(flash, (keys[:, :, :3], keys, keys, keys)).code
