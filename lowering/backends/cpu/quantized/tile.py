"""The inner loop of a quantized GEMM.

It sums the products of one block's codes in registers. With the input's scale `t` and the sum `n` of its
codes, and the weight's `scale` and `offset`, the block then adds `(sum * scale + n * offset) * t`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from devir.dialect.ops.quantized.blocks import BlockFormat
from devir.dialect.ops.quantized.packed import BlockedInput
from devir.lowering.backends.cpu.function import CpuFunctionBuilder
from devir.lowering.backends.cpu.gemm.dots import Dot
from devir.lowering.backends.cpu.gemm.tiles import FEW_ROWS, MAX_ROWS, Operands, fetch_ahead
from devir.lowering.backends.cpu.target import Target
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

_LOW_HALVES, _SIGN_BITS = 0x0F0F0F0F, -0x7F7F7F80


def split_halves(words: Value) -> tuple[Value, Value]:
    """Words of 4-bit codes as twice as many words of bytes."""
    return words & _LOW_HALVES, words >> 4 & _LOW_HALVES


def add_block(
    result: Pointer, total: Value, form: BlockedInput, block: Pointer, scale: Value, offset: Value
) -> None:
    """`total` has the sums of products with the codes of the input's `block`."""
    own = block.to(DType.float32) + form.code_words
    product = total.cast(DType.float32).fma(scale, offset * own[1])
    # LLVM would keep these sums in registers that the inner loop needs, and so spill them.
    result.store(product.fma(own[0], result.load(total.width, is_volatile=True)))


@dataclass(frozen=True)
class BlockedTile:
    """A step is a block. Without a `dot`, the input is not rounded, and the weight's codes become floats."""

    weight: BlockFormat
    input: BlockedInput
    dot: Dot | None
    pages_ahead: int

    @property
    def name(self) -> str:
        form = self.weight
        return f"int{form.bits}x{form.group}" + "_wide" * form.wide_scales + f"_by_{self.input.codes}"

    @property
    def step(self) -> tuple[int, int]:
        return self.input.words, self.weight.words

    def rows(self, target: Target, width: int) -> int:
        """As many as leave registers for a row of the panel, its unpacked codes and an input."""
        vectors, is_unpacked = -(-width // target.lanes()), self.dot is None or self.weight.bits == 4
        taken = vectors * (1 + is_unpacked) + 2 + self._saturates * self._together
        return max(1, min(MAX_ROWS, (target.registers - taken) // vectors))

    def emit(self, code: CpuFunctionBuilder, rows: int, width: int, operands: Operands) -> None:
        lanes, depth = code.target.lanes(), code.integer(operands.depth)
        results = [
            [operands.result + (operands.result_stride * row + column) for column in range(0, width, lanes)]
            for row in range(rows)
        ]
        with code.when(code.integer(operands.accumulates).eq(0)):
            for result in (result for row in results for result in row):
                result.store(code.constant(0, DType.float32).spread(lanes))
        with code.loop(0, operands.segments) as segment:
            starts = [Pointer.at(operands.left[segment * MAX_ROWS + row], DType.int32) for row in range(rows)]
            with code.loop(0, depth) as block:
                first = (segment * depth + block) * self.weight.words
                if rows > FEW_ROWS and operands.upcoming:
                    share = operands.upcoming_step
                    with code.loop(first * share, (first + self.weight.words) * share, 64) as byte:
                        (operands.upcoming + byte).prefetch()
                inputs = [start + block * self.input.words for start in starts]
                self._block(inputs, operands.right + first * width, results, lanes)

    def _block(
        self, inputs: list[Pointer], weights: Pointer, results: list[list[Pointer]], lanes: int
    ) -> None:
        code, form, width = weights.code, self.weight, len(results[0]) * lanes

        def row_of(first: Pointer) -> list[Value]:
            if len(inputs) <= FEW_ROWS:
                fetch_ahead(first, width, self.pages_ahead)
            return [(first + column).load(lanes) for column in range(0, width, lanes)]

        zero = code.constant(0, DType.int32 if self.dot else DType.float32).spread(lanes)
        sums = [[code.variable(zero) for _ in row] for row in results]
        per_word = self.input.code_words // form.code_words
        # LLVM would reorder the additions of unrolled steps, and then lack the registers.
        is_unrolled = not self._saturates or len(inputs) <= FEW_ROWS
        unroll = math.gcd(form.code_words, max(4 // per_word, 1)) if is_unrolled else 1
        with code.loop(0, form.code_words, unroll) as word:
            moved, panel = [start + word * per_word for start in inputs], weights + word * width
            for ahead in range(unroll):
                columns = [list(self._unpacked(words)) for words in row_of(panel + ahead * width)]
                for first in range(0, per_word, self._together):
                    parts = range(first, first + self._together)
                    for start, totals in zip(moved, sums, strict=True):
                        factors = {part: start[ahead * per_word + part].spread(lanes) for part in parts}
                        for codes, total in zip(columns, totals, strict=True):
                            total.set(self._add(total.get(), [(codes[at], factors[at]) for at in parts]))
        header = [row_of(weights + word * width) for word in range(form.code_words, form.words)]
        for column, words in enumerate(zip(*header, strict=True)):
            scale, offset = form.scale_and_offset(*words)
            offset = scale.fma(128, offset) if self._is_signed else offset
            for start, totals, row in zip(inputs, sums, results, strict=True):
                add_block(row[column], totals[column].get(), self.input, start, scale, offset)

    @property
    def _is_signed(self) -> bool:
        """Whether 128 is taken from each code, for an instruction that wants signed bytes."""
        return self.dot is not None and self.dot.signs_weights and self.weight.bits == 8

    @property
    def _saturates(self) -> bool:
        return self.dot is not None and self.dot.saturates

    @property
    def _together(self) -> int:
        """The input's words whose products are added before they widen. With 4-bit codes, two fit."""
        return 2 if self._saturates and self.weight.bits == 4 else 1

    def _unpacked(self, words: Value) -> Iterator[Value]:
        """What each of the input's words is multiplied by."""
        if self.dot is None:
            yield from (self.weight.code(words, position) for position in range(32 // self.weight.bits))
        elif self.weight.bits == 4:
            yield from split_halves(words)
        else:
            yield words ^ _SIGN_BITS if self._is_signed else words

    def _add(self, total: Value, factors: list[tuple[Value, Value]]) -> Value:
        if self.dot:
            return self.dot.add(total, *factors)
        [(weights, inputs)] = factors
        return weights.fma(inputs.bitcast(DType.float32), total)
