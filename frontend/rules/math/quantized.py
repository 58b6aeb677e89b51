"""Rules for the products of models that are already quantized."""

from __future__ import annotations

import functools
import operator

import numpy as np
import torch

from devir.dialect.builders.array import Array
from devir.dialect.constants import Data
from devir.dialect.ops.creation import Weight
from devir.frontend.rules.registry import Call, Unsupported, rule
from devir.frontend.torch_internals import untraced

# PyTorch packs int4 weights in blocks of rows, whose size divides this on every CPU.
_SLAB_ROWS = 128


@rule("_int_mm")
def integer_matmul(call: Call, a: Array, b: Array) -> Array:
    """In pieces that are exact in float32, where the kernels are fast and read a weight's bytes in place."""
    depth = a.shape[1]
    if not isinstance(depth, int) or depth == 0:
        return a.cast("int32") @ b.cast("int32")
    step = 2**24 // (128 * (128 if a.dtype.is_signed else 256))
    pieces = (
        a.slice(1, at, at + step).cast("float32") @ b.slice(0, at, at + step).cast("float32")
        for at in range(0, depth, step)
    )
    return functools.reduce(operator.add, (piece.cast("int32") for piece in pieces))


@rule("_weight_int4pack_mm_for_cpu")
def int4_matmul(call: Call, x: Array, packed: Array, group: int, scales_and_zeros: Array) -> Array:
    """It dequantizes in the form that `--pack-quantized-weights` finds, so the weight stays narrow."""
    builder, source = call.builder, call.builder.graph.node(packed.value)
    data, factors = builder.data_of(packed.value), builder.data_of(scales_and_zeros.value)
    if data is None or factors is None:
        raise Unsupported("is supported only for a weight and scales that are constant")
    name = source.op.key if source and isinstance(source.op, Weight) else "int4"
    codes = builder.constant(_int4_codes(data), f"{name}#codes")
    scales, zeros = (
        builder.constant(part[..., None], f"{name}#factors").cast("float32") for part in factors.T
    )
    rows, depth = codes.shape
    weight = (codes.reshape(rows, -1, group).cast("float32") - 8) * scales + zeros
    return (x.cast("float32") @ weight.reshape(rows, depth).transpose(0, 1)).cast(call.dtype)


def _int4_codes(packed: Data) -> Data:
    codes = np.empty((len(packed), packed.shape[1] * 2), np.uint8)
    for first in range(0, len(packed), _SLAB_ROWS):
        slab = codes[first : first + _SLAB_ROWS]
        slab.reshape(-1)[_sources(*slab.shape)] = _halves(packed[first : first + _SLAB_ROWS])
    return codes


@functools.lru_cache(4)
def _sources(rows: int, depth: int) -> Data:
    """Where each packed code comes from. That depends on the CPU, so it packs the positions' digits."""
    positions = np.arange(rows * depth, dtype=np.int32).reshape(rows, depth)
    sources = np.zeros(positions.size, np.int32)
    for shift in range(0, positions.size.bit_length(), 4):
        with untraced():
            digits = torch.from_numpy(positions >> shift & 15)
            moved = torch.ops.aten._convert_weight_to_int4pack_for_cpu(digits, 1).numpy()
        sources |= _halves(moved).astype(np.int32) << shift
    return sources


def _halves(pairs: Data) -> Data:
    return np.concatenate([pairs & 15, pairs >> 4], None)
