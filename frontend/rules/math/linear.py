"""Rules for matrix products and attention."""

from __future__ import annotations

from typing import Any

from devir.dialect.builders.array import Array, Operand
from devir.dialect.definition.op import replaced
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.frontend.rules.registry import RANDOM, Call, Unsupported, is_number, rule


@rule("matmul", "mm.default", "bmm.default", "mv", "dot", "vdot")
def matmul(call: Call, a: Array, b: Array) -> Array:
    return a @ b


@rule("linear")
def linear(call: Call, x: Array, weight: Array, bias: Array | None) -> Array:
    return x @ weight.T if bias is None else addmm(call, bias, x, weight.T, 1, 1)


@rule("addmm.default", "baddbmm.default", "addmv")
def addmm(call: Call, bias: Array, a: Array, b: Array, beta: Operand, alpha: Operand) -> Array:
    def scaled(x: Array, factor: Operand) -> Array:
        return x if is_number(factor, 1) else x * (factor if x.dtype.is_float else call.converted(factor))

    total = scaled(a.matmul(b, rounded=False), alpha)
    if not is_number(beta, 0):  # At 0, NaNs in `bias` are ignored.
        total = total + scaled(call.widened(bias), beta)
    return total.cast(call.dtype)


@rule("addbmm")
def addbmm(call: Call, bias: Array, a: Array, b: Array, beta: Operand, alpha: Operand) -> Array:
    batch, rows, depth = a.shape
    a, b = a.transpose(0, 1).reshape(rows, batch * depth), b.reshape(batch * depth, b.shape[2])
    return addmm(call, bias, a, b, beta, alpha)


@rule("bilinear")
def bilinear(call: Call, a: Array, b: Array, weight: Array, bias: Array | None) -> Array:
    pairs = (a.unsqueeze(-1) * b.unsqueeze(-2)).reshape(*a.shape[:-1], a.shape[-1] * b.shape[-1])
    return linear(call, pairs, weight.reshape(weight.shape[0], pairs.shape[-1]), bias)


@rule("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_matmul(
    call: Call, x: Array, weights: Array, ends: Array | None, bias: Any = None, *_: Any
) -> Array:
    """A mixture of experts: the rows up to each of `ends` are multiplied by that expert's matrix.

    Each expert's rows are cut into blocks of one length, so that shapes do not depend on the routing. There
    are at most twice as many blocks as experts.
    """
    if ends is None or bias is not None or (x.rank, weights.rank) != (2, 3):
        raise Unsupported("is supported only for rows in groups, with a matrix for each and no bias")
    builder, rows, experts, ends = call.builder, x.shape[0], weights.shape[0], ends.cast("int64")
    length, count = sizes.maximum(sizes.ceildiv(rows, experts), 1), sizes.minimum(rows, 2 * experts)
    starts = ends.pad(0, 1, -1)
    blocks = (ends - starts + (length - 1)) // length
    block_ends = blocks.scan(0)
    # How far an expert's rows move when each expert starts a new block.
    shift = (block_ends - blocks) * length - starts

    def owners(limits: Array, count: Size) -> Array:
        return (limits <= builder.iota([count, 1])).sum(1).minimum(experts - 1)

    owner, row = owners(block_ends, count), builder.iota([rows])
    sources = builder.iota([count * length]).reshape(count, length) - shift.gather(owner).unsqueeze(1)
    products = x.gather(sources.minimum(rows - 1)) @ weights.gather(owner)
    is_routed = row < ends.select(0, -1)
    places = builder.where(is_routed, row + shift.gather(owners(ends, rows)), 0)
    results = products.reshape(count * length, weights.shape[2]).gather(places)
    return builder.where(is_routed.unsqueeze(1), results, 0).cast(call.dtype)


@rule("scaled_dot_product_attention")
def attention(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    dropout: float,
    causal: bool,
    scale: float | Array | None,
    shares_heads: bool,
) -> Array:
    if dropout:
        raise Unsupported(RANDOM)
    if not isinstance(scale, float | int | None):
        q, scale = q * scale, 1.0
    if shares_heads and not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        if k.shape[-3] != v.shape[-3]:
            return NotImplemented
        groups = k.shape[-3]
        q, k, v = (_grouped(x, groups) for x in (q, k, v))
        mask = _grouped(mask, groups) if mask is not None and mask.rank > 2 else mask
    return q.attention(k, v, mask, scale, causal).reshape(call.shape)


def _grouped(x: Array, groups: Size) -> Array:
    """Splits the heads into groups, so that one head of keys broadcasts over each group of queries."""
    heads = x.shape[-3]
    split = (1, 1) if heads == 1 else (groups, sizes.floordiv(heads, groups))
    return x.reshape(replaced(x.shape, x.rank - 3, *split))
