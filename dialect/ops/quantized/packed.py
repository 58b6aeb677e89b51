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

# The largest code of a rounded input, and a floor for the largest magnitude, which keeps their ratio finite.
TOP_CODE, LEAST_PEAK = 127, 2.0**-120


class BlockedInput(Op, name="blocked_input"):
    """Each `group` elements of a row as int32 words: their codes, a float32 scale and the codes' sum.

    With `rounds`, the codes are int8. Otherwise they are the elements in float32, and the scale is 1.
    """

    internal, cost = True, 4
    group: int
    rounds: bool

    @property
    def code_words(self) -> int:
        return self.group // 4 if self.rounds else self.group

    @property
    def words(self) -> int:
        return self.code_words + 2

    def infer(self, need: Constraints, x: TensorType) -> TensorType:
        require_rank(require_float(x), 1)
        depth = x.shape[-1]
        if self.group < 1 or self.group % GROUP_STEP or not isinstance(depth, int) or depth % self.group:
            raise Invalid(f"needs rows of whole groups, which are a multiple of {GROUP_STEP}, but has {x}")
        return replace(x, shape=(*x.shape[:-1], depth // self.group * self.words), dtype=DType.int32)

    def reference(self, result: TensorType, x: Data) -> Data:
        codes = convert(x, DType.float32).reshape(*x.shape[:-1], x.shape[-1] // self.group, self.group)
        scales = np.ones_like(codes[..., :1])
        if self.rounds:
            peaks = np.maximum(np.abs(codes).max(-1, keepdims=True), LEAST_PEAK)
            codes, scales = np.rint(codes * (TOP_CODE / peaks)), peaks / TOP_CODE
        parts = (codes.astype(np.int8) if self.rounds else codes), scales, codes.sum(-1, keepdims=True)
        words = [np.ascontiguousarray(part).view(np.int32) for part in parts]
        return np.concatenate(words, -1).reshape(result.extents)


class BlockedMatmul(ReadsBlocks, PackedMatmul, name="blocked_matmul"):
    """A `packed_matmul` of a `blocked_input` by a quantized weight, whose words are cut into panels."""

    optional_input = False
    is_rounded: bool = False

    @property
    def input(self) -> BlockedInput:
        return BlockedInput(self.group, self.is_rounded)

    def infer(self, need: Constraints, a: TensorType, b: TensorType, *_: TensorType) -> TensorType:
        self.format.check_fields()
        words, whole = a.shape[-1] if a.rank else 0, self.input.words * max(self.segments, 1)
        if (a.rank, a.dtype, b.rank) != (2, DType.int32, 3) or not isinstance(words, int) or words % whole:
            raise Invalid(f"needs a matrix of whole blocks and panels of rank 3, but has {a} and {b}")
        self.format.check(b.with_shape(b.shape[:2]), words // self.input.words * self.group)
        return replace(super().infer(need, a.with_shape((a.shape[0], b.shape[1])), b), dtype=DType.float32)

    def reference(self, result: TensorType, a: Data, b: Data, *_: Data) -> Data:
        weight = self.format.unpack(b.swapaxes(1, 2).reshape(-1, b.shape[1]))[: result.extents[-1]]
        blocks = np.ascontiguousarray(a).reshape(len(a), a.shape[1] // self.input.words, self.input.words)
        codes = blocks[..., :-2].view(np.int8 if self.is_rounded else np.float32)
        return wide_matmul(
            (codes * blocks[..., -2:-1].view(np.float32)).reshape(-1, weight.shape[1]), weight.T
        )
