"""The product on tensor cores. A block computes one tile of the result, and then its epilogue.

The inputs pass through a ring of stages in shared memory, so that several steps' copies are under way while
one step is multiplied. The sums then pass through shared memory too, which makes the epilogue ordinary code
on vectors.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from devir.dialect.symbolic import sizes
from devir.lowering.backends.cuda.alignment import choose_vectors
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import VECTOR_BYTES, WARP, alignment_of, joined, lane_of
from devir.lowering.backends.cuda.gemm.operands import CopyingLoader, Loader, SharedTile, operands_of
from devir.lowering.backends.cuda.gemm.product import Epilogue, Product
from devir.lowering.backends.cuda.gemm.sums import sums_for
from devir.lowering.backends.cuda.kernel import GpuKernel, Stage
from devir.lowering.backends.cuda.kernels.spans import Span, spans
from devir.lowering.backends.cuda.target import allows_tf32
from devir.lowering.backends.cuda.warp import fragments, instructions
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import coordinates
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.runtime.dtypes import DType

# One `mma` takes so many rows, columns, and bytes along k.
MMA_ROWS, MMA_COLUMNS, MMA_DEPTH = 16, 8, 32
_THREADS = 4 * WARP
# For the addresses of each input. The sums of the largest tile leave fewer, as do float32's split inputs.
_ADDRESS_REGISTERS, _SCARCE_REGISTERS = 48, 24


@dataclass(frozen=True)
class Tile:
    """A stage is `depth` bytes deep. The four warps are laid out over its rows, columns and depth."""

    rows: int
    columns: int
    depth: int
    warps: tuple[int, int, int]
    stages: int

    @property
    def name(self) -> str:
        return f"mma_{self.rows}x{self.columns}"


SMALL = Tile(32, 32, 256, (1, 1, 4), 4)
MEDIUM = Tile(64, 64, 128, (2, 2, 1), 3)
TALL = Tile(128, 64, 64, (2, 2, 1), 4)
LARGE = Tile(128, 128, 64, (2, 2, 1), 4)


def tiles_for(fusion: Fusion, product: Product) -> list[Tile]:
    """Those for which there are enough registers."""
    if product.dtype is DType.float32:
        return [SMALL, MEDIUM]
    shared = SharedTile(LARGE.rows, LARGE.depth)
    is_plain = all(
        operand.copy_bytes == VECTOR_BYTES
        and CopyingLoader.fits(operand, shared, _THREADS, _SCARCE_REGISTERS)
        for operand in operands_of(fusion, product)
    )
    return [SMALL, MEDIUM, TALL] + [LARGE] * is_plain


class MmaKernel(GpuKernel):
    def __init__(self, fusion: Fusion, tile: Tile) -> None:
        super().__init__(fusion, Schedule({}))
        self.tile, self.product = tile, (product := Product(fusion.graph, self.anchor))
        self.left, self.right = operands_of(fusion, product)
        self.epilogue = epilogue = Epilogue(fusion, product)
        self.address_registers = _SCARCE_REGISTERS if product.dtype is DType.float32 else _ADDRESS_REGISTERS
        self.outputs = tile.columns // epilogue.halves
        self.grid = [
            product.batch.extent,
            sizes.ceildiv(product.row.extent, tile.rows),
            sizes.ceildiv(epilogue.outputs, self.outputs),
        ]

    def stages(self) -> list[Stage]:
        return [Stage(sizes.product(self.grid), self._emit, threads=_THREADS)]

    def _emit(self, emitter: GpuEmitter, _: list[Pointer]) -> None:
        code = emitter.code
        tiles = emitter.integer(sizes.product(self.grid))
        with code.loop(code.block_number(), tiles, code.block_count()) as number:
            batch, row, output = coordinates(emitter, number, self.grid)
            at = self.product.at_matrix(emitter, batch)
            _Block(self, at, row * self.tile.rows, output * self.outputs).emit()


class _Block:
    """One block's work on one tile."""

    def __init__(self, kernel: MmaKernel, emitter: GpuEmitter, row: Value, output: Value) -> None:
        self.kernel, self.emitter, self.code = kernel, emitter, emitter.code
        self.tile, self.product, self.epilogue = kernel.tile, kernel.product, kernel.epilogue
        self.first_row, self.first_output = row, output
        tile, (down, across, _) = self.tile, self.tile.warps
        self.thread = self.code.thread().cast(DType.int32)
        self.lane, warp = self.thread % WARP, self.thread // WARP
        self.warp_rows, self.warp_columns = tile.rows // down, tile.columns // across
        self.warp_row, self.warp_column = (
            warp % down * self.warp_rows,
            warp // down % across * self.warp_columns,
        )
        self.warp_depth = warp // (down * across)
        self.left, self.right = SharedTile(tile.rows, tile.depth), SharedTile(tile.columns, tile.depth)
        self.stage_bytes = (tile.rows + tile.columns) * tile.depth
        shape = self.warp_rows // MMA_ROWS, self.warp_columns // MMA_COLUMNS
        self.sums = sums_for(self.code, self.product.dtype, shape, allows_tf32(emitter.graph.function))

    def emit(self) -> None:
        code, tile, epilogue = self.code, self.tile, self.epilogue
        self._multiply()
        code.barrier()
        shared = code.shared(DType.float32, tile.warps[2] * tile.rows * tile.columns)
        self._store_sums(shared)
        code.barrier()
        vectors = choose_vectors(self.emitter.graph, epilogue.accesses, epilogue.loop, epilogue.cost, most=8)
        for span in spans([epilogue.loop], vectors):
            self._finish(shared, span)
        # The next tile's copies overwrite the sums.
        code.barrier()

    def _multiply(self) -> None:
        code, tile = self.code, self.tile
        depth, ahead = tile.depth // self.product.dtype.itemsize, tile.stages - 1
        steps = self.emitter.integer(sizes.ceildiv(self.product.k.extent, depth))
        shared, loaders = code.shared(DType.uint8, tile.stages * self.stage_bytes), list(self._loaders())

        def stage(number: Value) -> tuple[Pointer, Pointer]:
            start = shared + number * self.stage_bytes
            return start, start + tile.rows * tile.depth

        def fetch(step: Value, number: Value) -> None:
            with code.when(step < steps):
                for loader, target in zip(loaders, stage(number), strict=True):
                    loader.fetch(target, step * depth)
            instructions.commit_copies(code)

        with code.loop(0, ahead) as step:
            fetch(step, step.cast(DType.int32))
        current, free = (code.variable(code.constant(number, DType.int32)) for number in (0, ahead))
        with code.loop(0, steps) as step:
            instructions.wait_copies(code, ahead - 1)
            code.barrier()
            number = current.get()
            fetch(step + ahead, free.get())
            self._multiply_stage(*stage(number))
            free.set(number)
            current.set(number.eq(ahead).where(0, number + 1))
        instructions.wait_copies(code, 0)

    def _loaders(self) -> Iterator[Loader]:
        """A row or a column past the end repeats the last, and its sums are dropped."""
        kernel, emitter = self.kernel, self.emitter
        rows, outputs = emitter.integer(self.product.row.extent), emitter.integer(self.epilogue.outputs)

        def row(within: Value) -> Value:
            return (self.first_row + within.cast(DType.int64)).least(rows - 1)

        def column(within: Value) -> Value:
            half, output = (x.cast(DType.int64) for x in (within // kernel.outputs, within % kernel.outputs))
            return half * outputs + (self.first_output + output).least(outputs - 1)

        for operand, tile, source in ((kernel.left, self.left, row), (kernel.right, self.right, column)):
            can_copy = CopyingLoader.fits(operand, tile, _THREADS, kernel.address_registers)
            yield (CopyingLoader if can_copy else Loader)(operand, emitter, tile, source)

    def _multiply_stage(self, left: Pointer, right: Pointer) -> None:
        depth, short = self.product.k.extent, self.sums.too_short
        if not short or sizes.at_most(short + 1, depth):
            self._on_tensor_cores(left, right)
        elif sizes.at_most(depth, short):
            self._by_multiply_adds(left, right)
        else:
            is_short = self.emitter.integer(depth) <= short
            with self.code.when(is_short):
                self._by_multiply_adds(left, right)
            with self.code.when(~is_short):
                self._on_tensor_cores(left, right)

    def _by_multiply_adds(self, left: Pointer, right: Pointer) -> None:
        """For a k that fits one stage. Each lane reads the rows and the columns of its own sums."""
        dtype, (row, column) = self.product.dtype, fragments.c_position(self.lane, 0)
        width, layers = VECTOR_BYTES // dtype.itemsize, self.tile.warps[2]
        vectors = self.emitter.integer(sizes.ceildiv(self.product.k.extent, width))
        with self.code.loop(self.warp_depth.cast(DType.int64), vectors, layers) as vector:
            byte = vector.cast(DType.int32) * VECTOR_BYTES

            def load(start: Pointer, tile: SharedTile, first: Value, gap: int) -> list[Value]:
                addresses = (start + tile.offset(first + at, byte) for at in (0, gap))
                return [address.to(dtype).load(width, alignment=VECTOR_BYTES) for address in addresses]

            downs, acrosses = range(0, self.warp_rows, MMA_ROWS), range(0, self.warp_columns, MMA_COLUMNS)
            self.sums.add_exactly(
                [load(left, self.left, self.warp_row + row + at, MMA_ROWS // 2) for at in downs],
                [load(right, self.right, self.warp_column + column + at, 1) for at in acrosses],
            )

    def _on_tensor_cores(self, left: Pointer, right: Pointer) -> None:
        tile, lane = self.tile, self.lane

        def load(start: Pointer, count: int) -> list[Value]:
            """Every 16th row is shuffled alike."""
            return [instructions.load_matrices(start + at * tile.depth, 4) for at in range(0, count, 16)]

        for first in range(0, tile.depth, MMA_DEPTH * tile.warps[2]):
            byte = self.warp_depth * MMA_DEPTH + first
            row, column = self.warp_row + lane % 16, self.warp_column + lane % 8 + lane // 16 * 8
            rows = load(left + self.left.offset(row, byte + lane // 16 * VECTOR_BYTES), self.warp_rows)
            pairs = load(
                right + self.right.offset(column, byte + lane // 8 % 2 * VECTOR_BYTES), self.warp_columns
            )
            self.sums.add(rows, [pair.shuffle(pair, half) for pair in pairs for half in ((0, 1), (2, 3))])

    def _sum_at(self, shared: Pointer, layer: Value | int, row: Value, column: Value) -> Pointer:
        """Groups of four are shuffled, so that neither fragments nor vectors meet in a bank."""
        shuffle = (row & 1) * 16 + (row & 2) * 4 + (((column >> 5) ^ row ^ (row >> 1)) & 1) * 4
        return shared + ((row + layer * self.tile.rows) * self.tile.columns + (column ^ shuffle))

    def _store_sums(self, shared: Pointer) -> None:
        for ((down, across), total), first in itertools.product(self.sums.totals().items(), (0, 2)):
            row, column = fragments.c_position(self.lane, first)
            row, column = (
                row + self.warp_row + down * MMA_ROWS,
                column + self.warp_column + across * MMA_COLUMNS,
            )
            pair = total.shuffle(total, (first, first + 1))
            self._sum_at(shared, self.warp_depth, row, column).store(pair, alignment=8)

    def _load_sums(self, shared: Pointer, row: Value, column: Value, width: int) -> Value:
        """Added up over the warps that shared the depth."""
        piece, lanes = min(width, 4), []
        for start in range(0, width, piece):
            first, *others = (
                self._sum_at(shared, layer, row, column + start).load(
                    piece, alignment=alignment_of(DType.float32, piece)
                )
                for layer in range(self.tile.warps[2])
            )
            total = sum(others, first)
            lanes += [lane_of(total, lane) for lane in range(piece)]
        return joined(lanes)

    def _finish(self, shared: Pointer, span: Span) -> None:
        """The epilogue, for those of the tile's outputs that are in `span`."""
        code, emitter, epilogue, outputs = self.code, self.emitter, self.epilogue, self.kernel.outputs
        start, end = emitter.integer(span.start), emitter.integer(span.start + span.steps * span.width)
        per_row = outputs // span.width
        with (
            code.when((self.first_output + outputs > start) & (self.first_output < end)),
            code.loop(self.thread.cast(DType.int64), self.tile.rows * per_row, _THREADS) as number,
        ):
            item = number.cast(DType.int32)
            within, column = item // per_row, item % per_row * span.width
            row, output = (
                self.first_row + within.cast(DType.int64),
                self.first_output + column.cast(DType.int64),
            )
            with code.when(
                (row < emitter.integer(self.product.row.extent)) & (output >= start) & (output < end)
            ):
                at = emitter.inner({self.product.row: row, epilogue.output: output})
                at = at.along(epilogue.output, output, span.width) if span.width > 1 else at
                columns = (column + half * outputs for half in range(epilogue.halves))
                at.store_epilogue(
                    epilogue.root, *(self._load_sums(shared, within, each, span.width) for each in columns)
                )
