"""The register-blocked inner loop of every GEMM. One copy of each variant serves all kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from devir.dialect.definition.access import Access
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cpu.function import CpuFunctionBuilder, KernelModule
from devir.lowering.backends.cpu.gemm.dots import Dot
from devir.lowering.backends.cpu.target import Target
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter
from devir.lowering.codegen.function import Buffer, FunctionBuilder
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

# Each row takes a general register for its address.
MAX_ROWS = 8
# A tile of so few rows only waits for memory, so it asks for its own panel, some pages ahead.
FEW_ROWS, PAGE = 2, 4096
# The steps of a tile between two looks at what is left to do and to prefetch.
UNROLL = 4


def panel_width(target: Target, dtype: DType, columns: Size) -> int:
    """The widest panel whose padding wastes little."""
    lanes, count = target.lanes(dtype), max(sizes.example(columns), 1)

    def cost(vectors: int) -> float:
        padded = -(-count // (vectors * lanes)) * vectors
        return padded * (1 + 0.5 / vectors**2)

    return lanes * min(range(target.registers // 8, 0, -1), key=cost)


def tile_rows(target: Target, dtype: DType, width: int) -> int:
    """As many rows as leave registers for one row of the panel and one element of the left input."""
    vectors = -(-width // target.lanes(dtype))
    return max(1, min(MAX_ROWS, (target.registers - vectors - 1) // vectors))


def choose_rows(schedule: Schedule, best: int) -> int:
    return schedule.choose("tile_rows", best, range(1, MAX_ROWS + 1))


@dataclass(frozen=True)
class Operands:
    """`result[r, :] (+)= sum(left[s, r][k * left_step] * right[s * depth + k, :])` over all `s` and `k`.

    `left` holds the address of each row in each of `segments`, MAX_ROWS to a segment, so rows can lie
    anywhere. Steps and strides count elements, and `depth` counts the tile's steps. With each row of `right`
    it prefetches `upcoming_step` more bytes.
    """

    left: Pointer
    right: Pointer
    right_stride: Value | int
    depth: Value | int
    result: Pointer
    result_stride: Value | int
    accumulates: Value | int = 0
    left_step: Value | int = 1
    segments: Value | int = 1
    upcoming: Pointer | None = None
    upcoming_step: Value | int = 0


class Tile(Protocol):
    """An inner loop, for one form of the inputs."""

    @property
    def pages_ahead(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def step(self) -> tuple[int, int]:
        """The elements of a left row, and the rows of a panel, that it takes together."""

    def rows(self, target: Target, width: int) -> int:
        """The most that fit the registers."""

    def emit(self, code: CpuFunctionBuilder, rows: int, width: int, operands: Operands) -> None: ...


@dataclass(frozen=True)
class PlainTile:
    """Its left input has the dtype `left`. With a `dot`, a step is the two elements that a lane holds."""

    left: DType
    dot: Dot | None = None
    pages_ahead: int = 1

    @property
    def name(self) -> str:
        return f"{self.left}_pairs" if self.dot else str(self.left)

    @property
    def step(self) -> tuple[int, int]:
        return (2, 2) if self.dot else (1, 1)

    def rows(self, target: Target, width: int) -> int:
        return tile_rows(target, self.left, width)

    def emit(self, code: CpuFunctionBuilder, rows: int, width: int, operands: Operands) -> None:
        if self.dot:
            words = replace(
                operands, right=operands.right.to(DType.int32), upcoming_step=operands.upcoming_step * 2
            )
            _tile(code, rows, width, replace(self, left=DType.int32), words)
        else:
            _tile(code, rows, width, self, operands)


def multiply(module: KernelModule, rows: int, width: int, tile: Tile | DType, operands: Operands) -> None:
    """A tile of `rows` by `width`. A dtype stands for the plain tile whose left input has it."""
    tile = PlainTile(tile) if isinstance(tile, DType) else tile
    # Consecutive elements are reached by constant offsets, which take fewer instructions.
    is_strided = not isinstance(operands.left_step, int) or operands.left_step != 1
    given = {name: value for name, value in vars(operands).items() if value is not None}
    if not is_strided:
        del given["left_step"]
    name = f"tile_{rows}x{width}_{tile.name}_{operands.right.dtype}"
    name += ("_strided" if is_strided else "") + ("_prefetching" if operands.upcoming else "")
    name += f"_{tile.pages_ahead}_pages" if rows <= FEW_ROWS and tile.pages_ahead > 1 else ""
    if name not in module:
        kinds = [
            Buffer(v.dtype, exclusive=False) if isinstance(v, Pointer) else DType.int64
            for v in given.values()
        ]
        with module.function(name, kinds, inline=False) as code:
            tile.emit(code, rows, width, Operands(**dict(zip(given, code.arguments, strict=True))))
    operands.result.code.call(name, *given.values())


def multiply_rows(
    module: KernelModule,
    rows: Value,
    possible: Iterable[int],
    width: int,
    tile: Tile | DType,
    operands: Operands,
) -> None:
    """A tile whose number of rows is known only at run time."""
    for count in possible:
        with rows.code.when(rows.eq(count)):
            multiply(module, count, width, tile, operands)


def zeros(code: FunctionBuilder, dtype: DType, count: int) -> Pointer:
    """What stands in for a row that lies in the padding."""
    memory = code.stack(dtype, count)
    with code.loop(0, count) as position:
        memory[position] = 0
    return memory


def addresses(emitter: Emitter, stored: Access, padding: Pointer | None) -> Value:
    """The address of an input's element for each lane."""
    base = emitter.inputs[stored.value]
    found = (
        emitter.integer(stored.offset(emitter.graph), each_lane=True) * base.dtype.itemsize + base.address()
    )
    inside = emitter.active(stored, varying=True)
    return (inside.where(found, padding.address()) if inside and padding else found).spread(emitter.width)


def prefetch_share(row_bytes: int, tiles: Value) -> Value:
    """The `upcoming_step` with which so many tiles fetch the next panel between them."""
    return (tiles.code.integer(row_bytes - 1) // tiles + 1).least(128)


def _tile(code: CpuFunctionBuilder, rows: int, width: int, tile: PlainTile, operands: Operands) -> None:
    left, dot = tile.left, tile.dot
    # A register at a time: LLVM takes a vector whose length is no power of two apart into scalars.
    dtype, lanes = operands.result.dtype, math.gcd(code.target.lanes(operands.result.dtype), width)
    columns, factors = range(0, width, lanes), left if dot else dtype
    results = [
        operands.result + (operands.result_stride * row + column) for row in range(rows) for column in columns
    ]
    sums = [code.variable(code.constant(0, dtype).spread(lanes)) for _ in results]
    with code.when(code.integer(operands.accumulates).ne(0)):
        for result, total in zip(results, sums, strict=True):
            total.set(result.load(lanes))

    def step(starts: list[Pointer], right: Pointer, k: Value | int) -> None:
        right = right + operands.right_stride * k
        vectors = [(right + column).load(lanes).cast(factors) for column in columns]
        for row, start in enumerate(starts):
            factor = start[k * operands.left_step].cast(factors).spread(lanes)
            for vector, total in zip(vectors, sums[row * len(columns) :], strict=False):
                total.set(dot.add(total.get(), (vector, factor)) if dot else vector.fma(factor, total.get()))

    with code.loop(0, operands.segments) as segment:
        starts = [Pointer.at(operands.left[segment * MAX_ROWS + row], left) for row in range(rows)]
        depth = code.integer(operands.depth)
        right = operands.right + segment * depth * operands.right_stride
        done = depth & -UNROLL
        with code.loop(0, done, UNROLL) as k:
            moved, panel = (
                [start + k * operands.left_step for start in starts],
                right + k * operands.right_stride,
            )
            if rows > FEW_ROWS:
                _prefetch(operands, segment * depth + k)
            for ahead in range(UNROLL):
                if rows <= FEW_ROWS:
                    fetch_ahead(panel + operands.right_stride * ahead, width, tile.pages_ahead)
                step(moved, panel, ahead)
        with code.loop(done, depth) as k:
            step(starts, right, k)
    for result, total in zip(results, sums, strict=True):
        result.store(total.get())


def fetch_ahead(row: Pointer, width: int, pages: int) -> None:
    nbytes = width * row.dtype.itemsize
    unit = max(math.gcd(nbytes, PAGE // pages), 64)
    for first in range(0, nbytes, unit):
        start = _staggered(row.to(DType.uint8) + first, unit, pages)
        for line in range(0, unit, 64):
            (start + line).prefetch(locality=3)


def _staggered(position: Pointer, unit: int, pages: int) -> Pointer:
    """The `unit` bytes to prefetch at each `position` of a stream, from 1 to `pages` pages ahead.

    A core reads several pages at once faster than one. So the units take turns between those pages, and
    each turn goes through its own part of its page.
    """
    if pages == 1:
        return position + PAGE
    address, part = position.address(), PAGE // pages
    turn, within = address // unit & pages - 1, address // pages & part - unit
    return Pointer.at((address & -PAGE) + turn * (part - PAGE) + within, DType.uint8) + pages * PAGE


def _prefetch(operands: Operands, position: Value) -> None:
    """The share of UNROLL steps. The more tiles there are, the fewer lines it has."""
    if operands.upcoming:
        code, start = position.code, operands.upcoming + position * operands.upcoming_step
        start.prefetch()
        for first, last in ((1, UNROLL), (UNROLL, 2 * UNROLL)):
            with code.when(code.integer(operands.upcoming_step) > first * 64 // UNROLL):
                for line in range(first, last):
                    (start + line * 64).prefetch()


def transpose(
    module: KernelModule, side: int, source: Pointer, source_stride: int, target: Pointer, target_stride: int
) -> None:
    """Transposes a square."""
    dtype = source.stored
    name = f"transpose_{side}_{dtype}"
    if name not in module:
        with module.function(name, [Buffer(dtype), DType.int64] * 2, inline=False) as code:
            first, first_stride, second, second_stride = code.arguments
            rows = transposed([(first + first_stride * row).load(side) for row in range(side)])
            for row, vector in enumerate(rows):
                (second + second_stride * row).store(vector)
    source.code.call(name, source, source_stride, target, target_stride)


def transposed(rows: list[Value]) -> list[Value]:
    side, half = len(rows), len(rows) // 2
    low = [at // 2 + at % 2 * side for at in range(side)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.shuffle(b, [at + offset for at in low]) for a, b in pairs for offset in (0, half)]
    return rows
