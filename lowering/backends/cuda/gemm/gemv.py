"""The product of a few rows and a matrix, whose time is that of reading the matrix once.

A team of threads sums one column, or with a gate the two that belong together, for all the rows. Each block
first computes the ops before the left input, such as a norm, into its own shared memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from devir.dialect.mlir import ir
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cuda.alignment import Vectors, choose_vectors, consecutive_along
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import THREADS, WARP
from devir.lowering.backends.cuda.gemm.product import Epilogue, Product, loads_of
from devir.lowering.backends.cuda.gemm.sums import dot
from devir.lowering.backends.cuda.kernel import GpuKernel, Stage, blocks_for
from devir.lowering.backends.cuda.kernels.pointwise import PointwiseKernel
from devir.lowering.backends.cuda.kernels.reduction import ENOUGH_BLOCKS, ReductionKernel
from devir.lowering.backends.cuda.kernels.spans import Span, spans, vector_count
from devir.lowering.backends.cuda.kernels.team import Team, team_size
from devir.lowering.backends.kernel import Schedule
from devir.lowering.codegen.emitter import Emitter, coordinates
from devir.lowering.codegen.pointers import Pointer, Variable
from devir.lowering.codegen.value import Value
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.fusion.loop_nest import Loop
from devir.runtime.dtypes import DType

MAX_ROWS = 4
# Of the shared memory that holds the result of a prologue.
MAX_PROLOGUE_BYTES = 32 << 10
# The loads of the matrix that each thread has under way.
UNROLL = 4
# With so many columns, a warp for each fills a GPU.
MANY_COLUMNS = 2048


def most_rows(product: Product, has_prologue: bool) -> int:
    """For which this kernel can be used."""
    if not has_prologue:
        return MAX_ROWS
    if product.batch.extent != 1 or not isinstance(product.k.extent, int):
        return 0
    return min(MAX_ROWS, MAX_PROLOGUE_BYTES // max(product.k.extent * product.dtype.itemsize, 1))


def plain_kernel(fusion: Fusion, schedule: Schedule) -> PointwiseKernel | ReductionKernel:
    """For a prologue on its own."""
    return (PointwiseKernel if PointwiseKernel.suits(fusion) else ReductionKernel)(fusion, schedule)


class GemvKernel(GpuKernel):
    def __init__(self, fusion: Fusion) -> None:
        super().__init__(fusion, Schedule({}))
        graph, prologue = fusion.graph, fusion.prologue(0)
        self.product = product = Product(graph, self.anchor)
        self.epilogue = Epilogue(fusion, product)
        self.prologue = plain_kernel(fusion.part([prologue]), Schedule({"parts": 1})) if prologue else None
        self.body = fusion.part(fusion.results, [prologue] if prologue else [])
        self.rows = int(min(most_rows(product, bool(prologue)), sizes.interval(product.row.extent)[1]))
        along, across = Loop(product.k, product.k.extent), Loop(product.column, product.column.extent)
        matrix = loads_of(self.body, product.right)
        # If so, neighbouring threads take neighbouring columns.
        self.spread = consecutive_along(graph, matrix, across) > consecutive_along(graph, matrix, along)
        loads = [*loads_of(self.body, product.left), *matrix]
        vectors = Vectors() if self.spread else choose_vectors(graph, loads, along, cost=1, most=8)
        self.spans = spans([along], vectors)
        self.sums = product.batch.extent * self.epilogue.outputs
        self.team_size = team_size(self.sums, vector_count([along], vectors), self.spread)
        # The more columns a block has, the less it spends on the prologue for each.
        if not self.spread and (prologue or sizes.example(self.sums) >= MANY_COLUMNS):
            self.team_size = sizes.minimum(self.team_size, WARP)

    def stages(self) -> list[Stage]:
        blocks = blocks_for(self.sums * self.team_size) * sizes.minimum(self.product.row.extent, 1)
        return [Stage(sizes.minimum(blocks, ENOUGH_BLOCKS) if self.prologue else blocks, self._emit)]

    def _emit(self, emitter: GpuEmitter, _: list[Pointer]) -> None:
        code, product, epilogue = emitter.code, self.product, self.epilogue
        code.rounds_in_pairs = bool(self.body.prologue(1))  # It then rounds each element of the matrix.
        inputs = emitter.of_part(self.body, self._run_prologue(emitter))
        team, rows = Team(emitter, self.team_size, self.spread), emitter.integer(product.row.extent)
        with team.rows(emitter.integer(self.sums)) as (number, _part, exists):
            batch, output = coordinates(emitter, number, [product.batch.extent, epilogue.outputs])
            columns = [output + emitter.integer(half * epilogue.outputs) for half in range(epilogue.halves)]
            zero = code.constant(0, DType.float32)
            sums = [[code.variable(zero) for _ in columns] for _ in range(self.rows)]
            for span in self.spans:
                self._accumulate(product.at_matrix(inputs, batch), team, span, columns, sums)
            for row, totals in enumerate(sums):
                with self._if_present(emitter, row):
                    for total in totals:
                        total.set(team.reduce(total.get(), Value.__add__))
            with code.loop(team.member, exists.where(rows, 0), team.size) as own:
                at = emitter.inner({product.batch: batch, product.row: own, epilogue.output: output})
                at.store_epilogue(epilogue.root, *(_selected(own, half) for half in zip(*sums, strict=True)))

    def _run_prologue(self, emitter: GpuEmitter) -> dict[ir.Value, Pointer]:
        """Gives where it left its result."""
        if self.prologue is None:
            return {}
        code, root, (stage,) = emitter.code, self.prologue.fusion.root, self.prologue.stages()
        # Teams combine their values at the start of shared memory.
        width = self.prologue.row_vectors.width if isinstance(self.prologue, ReductionKernel) else 1
        start = THREADS * width * DType.float64.itemsize // root.type.dtype.itemsize
        shared = (
            code.shared(root.type.dtype, start + self.rows * sizes.example(self.product.k.extent)) + start
        )
        with code.as_block(code.integer(0), code.integer(1)):
            stage.emit(emitter.of_part(self.prologue.fusion, {root.result: shared}), [])
        code.barrier()
        return {root.result: shared}

    def _accumulate(
        self, emitter: Emitter, team: Team, span: Span, columns: list[Value], sums: list[list[Variable]]
    ) -> None:
        code, product, count = emitter.code, self.product, emitter.integer(span.items)
        steps: Size = sizes.ceildiv(span.items, self.team_size)
        unroll = min(steps, UNROLL) if isinstance(steps, int) else UNROLL if span is self.spans[0] else 1
        with code.loop(team.member, count, team.size * unroll) as first:
            items = [first + team.size * step for step in range(unroll)]
            places = [span.at(emitter, item.least(count - 1)) for item in items]
            matrix = [
                [at.inner({product.column: each}).element(product.right) for each in columns] for at in places
            ]
            for row, totals in enumerate(sums):
                with self._if_present(emitter, row):
                    for item, at, vectors in zip(items, places, matrix, strict=True):
                        left = at.inner({product.row: code.integer(row)}).element(product.left)
                        for total, right in zip(totals, vectors, strict=True):
                            added = dot(left.spread(span.width), right, total.get())
                            total.set((item < count).where(added, total.get()))

    def _if_present(self, emitter: Emitter, row: int) -> contextlib.AbstractContextManager[None]:
        return emitter.code.when(emitter.integer(self.product.row.extent) > row)


def _selected(position: Value, variables: Sequence[Variable]) -> Value:
    value = variables[0].get()
    for at, variable in enumerate(variables[1:], 1):
        value = position.eq(at).where(variable.get(), value)
    return value
