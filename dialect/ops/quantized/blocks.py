"""The one format of quantized weights.

A row is cut into groups, and each group is stored as a block of int32 words: its unsigned codes, then its
scale and its offset. An element is `code * scale + offset`. Since the scales lie among the codes, a quantized
weight is one tensor, whose rows can be gathered, joined, uploaded and packed like any others.

A word holds four consecutive codes in its bytes, which is what dot-product instructions multiply. With 4
bits, those are the low halves of the bytes, and the next four codes are the high halves.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.definition.op import Element
from devir.dialect.diagnostics import Invalid
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import TensorType
from devir.runtime.dtypes import DType

# Every group is a multiple of this, the codes in a word of the narrowest format.
GROUP_STEP = 8


@dataclass(frozen=True)
class BlockFormat:
    """The scale and the offset are the bfloat16 halves of one word or, with `wide_scales`, two float32."""

    bits: int
    group: int
    wide_scales: bool = False

    @property
    def code_words(self) -> int:
        return self.group * self.bits // 32

    @property
    def words(self) -> int:
        return self.code_words + 1 + self.wide_scales

    def blocks(self, depth: int) -> int:
        """Those of a row of `depth` elements. The last is padded."""
        return -(-depth // self.group)

    def check_fields(self) -> None:
        if self.bits not in (4, 8) or self.group < 1 or self.group % GROUP_STEP:
            raise Invalid(f"needs 4 or 8 bits, and a group that is a multiple of {GROUP_STEP}")

    def check(self, rows: TensorType, depth: Size) -> None:
        """Raise unless the last dimension of `rows` holds `depth` elements."""
        self.check_fields()
        if not isinstance(depth, int) or depth < 1:
            raise Invalid(f"needs rows of a static, positive length, but they have {depth} elements")
        words = self.blocks(depth) * self.words
        if rows.dtype is not DType.int32 or rows.shape[-1:] != (words,):
            raise Invalid(f"needs {words} int32 words for each row of {depth} elements, but has {rows}")

    def pack(self, codes: Data, scales: Data, offsets: Data) -> Data:
        """Rows of words, from uint8 codes `[..., blocks, group]`, and scales and offsets `[..., blocks]`."""
        if self.bits == 4:
            quads = np.ascontiguousarray(codes).view(np.uint32)
            codes = quads[..., ::2] | quads[..., 1::2] << 4
        header = convert(
            np.stack([scales, offsets], -1), DType.float32 if self.wide_scales else DType.bfloat16
        )
        parts = [np.ascontiguousarray(part).view(np.int32) for part in (codes, header)]
        return np.concatenate(parts, -1).reshape(*scales.shape[:-1], -1)

    def unpack(self, rows: Data) -> Data:
        """The float32 elements of rows of words, with the padding."""
        count = rows.shape[-1] // self.words
        blocks = np.ascontiguousarray(rows).reshape(*rows.shape[:-1], count, self.words)
        codes: Data = blocks[..., : self.code_words].view(np.uint8)
        if self.bits == 4:
            quads = codes.reshape(*codes.shape[:-1], self.code_words, 1, 4)
            codes = np.concatenate([quads & 15, quads >> 4], -2).reshape(*codes.shape[:-1], self.group)
        stored = DType.float32 if self.wide_scales else DType.bfloat16
        header = convert(blocks[..., self.code_words :].view(stored.numpy), DType.float32)
        return (codes * header[..., :1] + header[..., 1:]).reshape(*rows.shape[:-1], count * self.group)

    def code(self, word: Element, position: Element | int) -> Element:
        """Inside a kernel, element `position` of a group, from the word that holds it."""
        shift = (position & 3) * 8 + (position & 4) if self.bits == 4 else (position & 3) * 8
        return ((word >> shift) & ((1 << self.bits) - 1)).cast(DType.float32)

    def scale_and_offset(self, *header: Element) -> tuple[Element, Element]:
        """Inside a kernel, from the words after a block's codes."""
        scale, offset = header if self.wide_scales else (header[0] << 16, header[0] & -0x10000)
        return scale.bitcast(DType.float32), offset.bitcast(DType.float32)
