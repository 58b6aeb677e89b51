"""A quantized matmul in the form that the CPU's kernel wants."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import Constraints, Op, require_float
from devir.dialect.diagnostics import Invalid
from devir.dialect.ops.internal import PackedMatmul
from devir.dialect.ops.linear import require_rank, wide_matmul
from devir.dialect.ops.quantized.blocks import GROUP_STEP
from devir.dialect.ops.quantized.weights import ReadsBlocks
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

# A floor for a group's largest magnitude. It keeps the scale normal, and so its reciprocal finite.
LEAST_PEAK = 2.0**-118


def _check_codes(codes: DType) -> None:
    if codes not in (DType.int8, DType.uint8, DType.float32):
        raise Invalid(f"needs codes of int8, uint8 or float32, but has {codes}")


class BlockedInput(Op, name="blocked_input"):
    """Each `group` elements of a row as int32 words: their codes, a float32 scale and the codes' sum.

    The `codes` are int8, or uint8 for an input that is never negative. In float32 they are the elements
    themselves, and the scale is 1. With `bounds_pairs`, the scale also covers the sum of each two
    neighbours, so that their products with any two bytes add up within an int16.
    """

    internal, cost = True, 4
    group: int
    codes: DType
    bounds_pairs: bool = False

    @property
    def rounds(self) -> bool:
        return self.codes.is_integer

    @property
    def top_code(self) -> int:
        return int(np.iinfo(self.codes.numpy).max)

    @property
    def code_words(self) -> int:
        return self.group * self.codes.itemsize // 4

    @property
    def words(self) -> int:
        return self.code_words + 2

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        require_rank(require_float(x), 1)
        depth = x.shape[-1]
        _check_codes(self.codes)
        if self.group < 1 or self.group % GROUP_STEP or not isinstance(depth, int) or depth % self.group:
            raise Invalid(f"needs rows of whole groups, which are a multiple of {GROUP_STEP}, but has {x}")
        return replace(x, shape=(*x.shape[:-1], depth // self.group * self.words), dtype=DType.int32)

    def reference(self, result: TensorType, x: Data) -> Data:
        codes = convert(x, DType.float32).reshape(*x.shape[:-1], x.shape[-1] // self.group, self.group)
        scales = np.ones_like(codes[..., :1])
        if self.rounds:
            covered = [codes, codes[..., ::2] + codes[..., 1::2]] if self.bounds_pairs else [codes]
            peaks = np.maximum(np.abs(np.concatenate(covered, -1)).max(-1, keepdims=True), LEAST_PEAK)
            codes, scales = np.rint(codes * (self.top_code / peaks)), peaks / self.top_code
        parts = codes.astype(self.codes.numpy), scales, codes.sum(-1, keepdims=True)
        words = [np.ascontiguousarray(part).view(np.int32) for part in parts]
        return np.concatenate(words, -1).reshape(result.extents)


class BlockedMatmul(ReadsBlocks, PackedMatmul, name="blocked_matmul"):
    """A `packed_matmul` of a `blocked_input` by a quantized weight, whose words are cut into panels."""

    input_codes: DType = DType.float32
    bounds_pairs: bool = False

    @property
    def input(self) -> BlockedInput:
        return BlockedInput(self.group, self.input_codes, self.bounds_pairs)

    def infer(self, need: Constraints, a: TensorType, b: TensorType, *chosen: TensorType) -> TensorType:
        self.format.check_fields()
        _check_codes(self.input_codes)
        require_rank(a, 2)
        require_rank(b, 3)
        words, whole = a.shape[-1], self.input.words * max(self.segments, 1)
        if a.dtype is not DType.int32 or not isinstance(words, int) or words % whole:
            raise Invalid(f"needs rows of whole blocks, but has {a}")
        self.format.check(b.with_shape(b.shape[:-1]), words // self.input.words * self.group)
        result = super().infer(need, a.with_shape((*a.shape[:-1], b.shape[-2])), b, *chosen)
        return replace(result, dtype=DType.float32)

    def reference(self, result: TensorType, a: Data, b: Data, *chosen: Data) -> Data:
        *batch, panels, words, width = (b := b[chosen]).shape
        weight = self.format.unpack(b.mT.reshape(*batch, panels * width, words))[..., : result.extents[-1], :]
        count = a.shape[-1] // self.input.words
        blocks = np.ascontiguousarray(a).reshape(*a.shape[:-1], count, self.input.words)
        rows = blocks[..., :-2].view(self.input_codes.numpy) * blocks[..., -2:-1].view(np.float32)
        return wide_matmul(rows.reshape(*a.shape[:-1], weight.shape[-1]), weight.mT)
