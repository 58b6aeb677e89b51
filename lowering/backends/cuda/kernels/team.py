"""The threads of a block that work on one row, and how they combine their values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import THREADS, WARP, alignment_of
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.value import Value

Combine = Callable[[Value, Value], Value]

# A team doubles while each thread has more items than this.
ITEMS_PER_THREAD = 4
# So many neighbouring threads fill a 32-byte sector of memory with a float32 each.
_SECTOR = 8


def team_size(rows: Size, items: Size, spread: bool, width: int = 1) -> Size:
    """A power of two, for rows of so many items. Where `spread`, a team takes `width` rows at once."""
    side_by_side = int(min(max(WARP // width, _SECTOR), sizes.interval(rows)[1])) if spread else 1
    most = THREADS >> (side_by_side - 1).bit_length()
    size: Size = 1
    for smaller in (1 << bit for bit in range(most.bit_length() - 1)):
        # Up to a warp, neighbouring threads are needed for neighbouring items.
        enough = smaller * (ITEMS_PER_THREAD if spread or smaller >= WARP else 1)
        size += smaller * sizes.minimum(sizes.maximum(items - 1, 0) // enough, 1)
    # As one atom, it keeps the sizes that are made from it short.
    return size if isinstance(size, int) else sizes.Call("min", size, most).expr


def schedule_team(schedule: Schedule, best: Size) -> Size:
    return schedule.choose_size("team", best, [1 << bit for bit in range(THREADS.bit_length())])


class Team:
    """With `spread`, neighbouring threads are in different teams, and a team is a column of the block.

    The whole block must call `reduce` and `scan` together.
    """

    def __init__(self, emitter: GpuEmitter, size: Size, spread: bool) -> None:
        self.code, self.size, self.thread = emitter.code, emitter.integer(size), emitter.code.thread()
        self.per_block = _divided(self.code.integer(THREADS), self.size)
        side_by_side = self.per_block if spread else self.size
        low, high = self.thread & (side_by_side - 1), _divided(self.thread, side_by_side)
        self.number: Value = low if spread else high
        self.member: Value = high if spread else low
        # The bits in which the numbers of its threads differ, and those in which they may at any size.
        self.bits = THREADS - self.per_block if spread else self.size - 1
        most = 1 << (int(sizes.interval(size)[1]) - 1).bit_length()
        self.possible = THREADS - THREADS // most if spread else most - 1

    @contextlib.contextmanager
    def rows(self, count: Value, parts: Value | int = 1) -> Iterator[tuple[Value, Value, Value]]:
        """Shares out each part of each row. Gives the row, the part, and whether they are the team's own.

        A team past the last row repeats that row, since its threads must reach every barrier.
        """
        code = self.code
        tasks = (count * self.size + (THREADS - 1)) // THREADS * parts
        with code.loop(code.block_number(), tasks, code.block_count()) as task:
            row = task // parts * self.per_block + self.number
            yield row.least(count - 1), task % parts, row < count

    def reduce(self, value: Value, combine: Combine) -> Value:
        """The members' values combined, for each member."""
        for bit, is_used in self._lane_bits():
            value = is_used.where(combine(value, self.code.exchange(value, bit)), value)
        if self.possible < WARP:
            return value
        total = self.code.variable(value)
        with self._warp_values(value) as ((_, _, value), *others):
            for _, is_used, other in others:
                value = is_used.where(combine(value, other), value)
            total.set(value)
        return total.get()

    def scan(self, value: Value, combine: Combine) -> tuple[Value, Value]:
        """The values of the members up to this one combined in order, and those of all."""
        running = total = value
        for bit, is_used in self._lane_bits():
            other, is_later = self.code.exchange(total, bit), (self.thread & bit).ne(0)
            running = (is_used & is_later).where(combine(other, running), running)
            total = is_used.where(combine(is_later.where(other, total), is_later.where(total, other)), total)
        if self.possible < WARP:
            return running, total
        prefix, whole = self.code.variable(running), self.code.variable(total)
        with self._warp_values(total) as ((_, _, total), *others):
            for warp, is_used, other in others:
                with self.code.when((self.thread & self.bits & -WARP).eq(warp)):
                    prefix.set(combine(total, running))
                total = is_used.where(combine(total, other), total)
            whole.set(total)
        return prefix.get(), whole.get()

    def _lane_bits(self) -> list[tuple[int, Value]]:
        return [(bit, (self.bits & bit).ne(0)) for bit in (1, 2, 4, 8, 16) if self.possible & bit]

    @contextlib.contextmanager
    def _warp_values(self, value: Value) -> Iterator[list[tuple[int, Value, Value]]]:
        """For each warp that the team may have: its bits, whether the team does, and its `value`.

        The block is skipped by a team within one warp.
        """
        code, width, warp_bits = self.code, value.width, self.bits & -WARP
        shared, alignment = code.shared(value.dtype, THREADS * width), alignment_of(value.dtype, width)

        def value_of(warp: int) -> Value:
            return (shared + ((self.thread & ~warp_bits) | warp) * width).load(width, alignment=alignment)

        with code.when(warp_bits.ne(0)):
            (shared + self.thread * width).store(value, alignment=alignment)
            code.barrier()
            warps = [warp for warp in range(0, THREADS, WARP) if warp & self.possible == warp]
            yield [(warp, (warp_bits & warp).eq(warp), value_of(warp)) for warp in warps]
            # The next use overwrites these values.
            code.barrier()


def _divided(number: Value, power_of_two: Value) -> Value:
    return number >> (power_of_two - 1).apply("llvm.intr.ctpop")
