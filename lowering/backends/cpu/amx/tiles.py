"""The inner loops of a GEMM on AMX. Four registers hold sums, two the left input and two the right."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from devir.dialect.ops.quantized.blocks import BlockFormat
from devir.dialect.ops.quantized.packed import BlockedInput
from devir.lowering.backends.cpu.amx.instructions import SIDE, TileRegister, configure
from devir.lowering.backends.cpu.gemm.panels import Panel
from devir.lowering.backends.cpu.quantized.tile import add_block, split_halves
from devir.lowering.codegen.function import FunctionBuilder
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

# A tile's rows, and the columns that it multiplies at a time.
SPAN = 2 * SIDE


@dataclass(frozen=True)
class Rows:
    """Evenly spaced rows of words. Each register takes half of them, so an odd middle one is in both."""

    first: Pointer
    stride: Value | int
    count: Value

    @property
    def half(self) -> Value:
        return (self.count + 1) >> 1

    def halves(self, offset: Value | int = 0) -> tuple[Pointer, Pointer]:
        return self.first + offset, self.first + ((self.count - self.half) * self.stride + offset)


class _Sums:
    """The registers for `columns` columns of a tile's result."""

    def __init__(self, code: FunctionBuilder, columns: int) -> None:
        self.code, self.offsets = code, range(0, columns, SIDE)

    def places(self, rows: Rows) -> Iterator[tuple[TileRegister, Pointer]]:
        for column, offset in enumerate(self.offsets):
            for half, first in enumerate(rows.halves(offset)):
                yield TileRegister(self.code, 2 * column + half), first

    def add(self, dtype: DType, left: Rows, offset: Value | int, right: Pointer, stride: int) -> None:
        for column, start in enumerate(self.offsets):
            weights = TileRegister(self.code, 6 + column)
            weights.load(right + start, stride, is_reused=False)
            for half, first in enumerate(left.halves(offset)):
                inputs = TileRegister(self.code, 4 + half)
                if column == 0:
                    inputs.load(first, left.stride)
                TileRegister(self.code, 2 * column + half).add_product(dtype, inputs, weights)


class AmxTile:
    # The words of a left row that one instruction takes.
    words: int
    # The elements of a left row, and the rows of a panel, that a step takes.
    step: tuple[int, int]

    def configure(self, height: Value) -> None:
        sums, left, right = (height, SIDE), (height, self.words), (self.words, SIDE)
        configure(height.code, [sums] * 4 + [left] * 2 + [right] * 2)

    def multiply(self, left: Rows, steps: Value, panel: Panel) -> None:
        width = panel.result_stride
        starts = range(0, width, SPAN)
        share = (panel.upcoming_step * self.step[1] + (len(starts) - 1)) // len(starts)
        for number, start in enumerate(starts):
            work = _Work(
                left=left,
                right=panel.right.to(DType.int32) + start,
                result=Rows(panel.result + start, width, left.count),
                width=width,
                columns=min(SPAN, width - start),
                steps=steps,
                accumulates=panel.accumulates.ne(0),
                upcoming=panel.upcoming + steps * share * number,
                share=share,
            )
            self._columns(steps.code, work)

    def _columns(self, code: FunctionBuilder, work: _Work) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class _Work:
    """Some `columns` of a panel of `width`. Each step prefetches `share` more bytes of `upcoming`."""

    left: Rows
    right: Pointer
    result: Rows
    width: int
    columns: int
    steps: Value
    accumulates: Value
    upcoming: Pointer
    share: Value

    def prefetch(self, step: Value) -> None:
        with step.code.loop(step * self.share, (step + 1) * self.share, 64) as byte:
            (self.upcoming + byte).prefetch()


def _words_at_a_time(words: int) -> int:
    """All instructions must take the same number."""
    return next(count for count in range(SIDE, 0, -1) if words % count == 0)


class PairedTile(AmxTile):
    """For bfloat16, in segments of `depth` elements."""

    def __init__(self, depth: int) -> None:
        self.words = _words_at_a_time(depth // 2)
        self.step = 2 * self.words, 2 * self.words

    def _columns(self, code: FunctionBuilder, work: _Work) -> None:
        sums = _Sums(code, work.columns)
        for register, first in sums.places(work.result):
            register.zero()
            with code.when(work.accumulates):
                register.load(first, work.width)
        with code.loop(0, work.steps) as step:
            word = step * self.words
            sums.add(DType.bfloat16, work.left, word, work.right + word * work.width, work.width)
            work.prefetch(step)
        for register, first in sums.places(work.result):
            register.store(first, work.width)


class QuantizedTile(AmxTile):
    """A step is a block. The vector units scale one block's sums while AMX multiplies the next."""

    def __init__(self, weight: BlockFormat, input: BlockedInput) -> None:
        self.weight, self.input = weight, input
        self.words, self.step = _words_at_a_time(input.code_words), (input.words, weight.words)

    def _columns(self, code: FunctionBuilder, work: _Work) -> None:
        sums = _Sums(code, work.columns)
        stored = Rows(code.stack(DType.int32, SPAN * SPAN), SPAN, work.left.count)
        unpacked = code.stack(DType.int32, self.input.code_words * SPAN)
        with code.when(~work.accumulates), code.loop(0, work.left.count) as row:
            for offset in sums.offsets:
                zeros = code.constant(0, DType.float32).spread(SIDE)
                (work.result.first + (row * work.width + offset)).store(zeros)
        # Each turn multiplies a block, unpacks the next and scales the one before.
        with code.loop(-1, work.steps + 1) as block:
            is_multiplied = (block >= 0) & (block < work.steps)
            with code.when(is_multiplied):
                codes = (unpacked, SPAN) if self.weight.bits == 4 else (self._block(work, block), work.width)
                self._multiply(sums, work.left, block, *codes)
                work.prefetch(block)
            if self.weight.bits == 4:
                with code.when(block + 1 < work.steps):
                    self._unpack(work, block + 1, unpacked)
            with code.when(block > 0):
                self._scale(work, block - 1, stored.first)
            with code.when(is_multiplied):
                for register, first in sums.places(stored):
                    register.store(first, SPAN)
            for register, _ in sums.places(stored):
                register.zero()

    def _block(self, work: _Work, block: Value) -> Pointer:
        return work.right + block * (self.weight.words * work.width)

    def _multiply(self, sums: _Sums, left: Rows, block: Value, codes: Pointer, stride: int) -> None:
        with block.code.loop(0, self.input.code_words, self.words) as word:
            sums.add(self.input.codes, left, block * self.input.words + word, codes + word * stride, stride)

    def _unpack(self, work: _Work, block: Value, codes: Pointer) -> None:
        with block.code.loop(0, self.weight.code_words) as word:
            for offset in range(0, work.columns, SIDE):
                packed = (self._block(work, block) + (word * work.width + offset)).load(SIDE)
                for half, words in enumerate(split_halves(packed)):
                    (codes + ((word * 2 + half) * SPAN + offset)).store(words)

    def _scale(self, work: _Work, block: Value, sums: Pointer) -> None:
        form, weights, columns = self.weight, self._block(work, block), {}
        for offset in range(0, work.columns, SIDE):
            header = (weights + (word * work.width + offset) for word in range(form.code_words, form.words))
            columns[offset] = form.scale_and_offset(*(each.load(SIDE) for each in header))
        with block.code.loop(0, work.left.count) as row:
            inputs = work.left.first + (row * work.left.stride + block * self.input.words)
            for offset, factors in columns.items():
                total = (sums + (row * SPAN + offset)).load(SIDE)
                add_block(
                    work.result.first + (row * work.width + offset), total, self.input, inputs, *factors
                )
