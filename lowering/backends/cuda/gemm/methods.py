"""Which method computes a product of which sizes. The limits are estimates, and were not measured."""

from __future__ import annotations

from collections.abc import Iterator

from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cuda.gemm import gemv, library, mma
from devir.lowering.backends.cuda.gemm.operands import operands_of
from devir.lowering.backends.cuda.gemm.product import Product
from devir.lowering.fusion.fusion import Fusion

GEMV, CUBLASLT, CUBLAS = "gemv", "cublaslt", "cublas"
TILES = {tile.name: tile for tile in (mma.SMALL, mma.MEDIUM, mma.TALL, mma.LARGE)}

# The most elements of the result for these tiles. Beyond that, larger ones still give a GPU enough blocks.
SMALL_ELEMENTS, MEDIUM_ELEMENTS = 1 << 18, 1 << 21
# A product is large from so many multiplications on, or from the second if an input cannot be copied whole.
LARGE_WORK, LARGE_GATHERED_WORK = 1 << 30, 1 << 24
# Up to this k, a further pass over the result costs more than the library gains.
SHALLOW = 1024
# So it does up to so many rows, where the time is that of reading the right input.
FEW_ROWS = 128
# From this k on, blocks should share the sums, which only the library does.
DEEP = 1 << 16


class Methods:
    """For a product and its epilogue."""

    def __init__(self, body: Fusion, has_prologue: bool) -> None:
        assert body.anchor is not None
        self.body, self.elements = body, body.anchor.type.numel
        self.product = product = Product(body.graph, body.anchor)
        self.has_library = library.can_compute(body, product)
        self.gemv_rows = gemv.most_rows(product, has_prologue)
        self.tiles = mma.tiles_for(body, product)

    def possible(self) -> list[str]:
        """Those that are right at all sizes."""
        if self.product.needs_library:
            return [CUBLAS]
        is_short = sizes.at_most(self.product.row.extent, self.gemv_rows)
        return [GEMV] * is_short + [tile.name for tile in self.tiles] + [CUBLASLT, CUBLAS] * self.has_library

    def choices(self, streams_weights: bool) -> dict[str, Size]:
        """Those that some sizes need, each with a size that is 1 when it is to run, and otherwise 0."""
        if self.product.needs_library or (streams_weights and self.has_library):
            return {CUBLAS: 1}
        choices: dict[str, Size] = {}
        reached: Size = 0
        is_left: Size = 1
        for name, limit in self._ladder():
            if sizes.at_most(self.elements, limit):
                return choices | {name: is_left}
            if not sizes.at_most(limit, reached) and not sizes.at_most(limit + 1, self.elements):
                reached = sizes.maximum(reached, limit)
                is_beyond = sizes.minimum(sizes.maximum(self.elements - reached, 0), 1)
                choices[name], is_left = is_left - is_beyond, is_beyond
        raise AssertionError("the last method has no limit")

    def _ladder(self) -> Iterator[tuple[str, Size]]:
        """The methods from small to large, each with the most elements that its result may have."""
        product, elements = self.product, self.elements
        if self.has_library and sizes.at_most(DEEP, product.k.extent):
            yield CUBLASLT, elements
        yield GEMV, product.batch.extent * self.gemv_rows * product.column.extent
        *smaller, largest = self._useful_tiles()
        limits = dict(zip(smaller, (SMALL_ELEMENTS, MEDIUM_ELEMENTS), strict=False))
        if (large := self._large()) is None:
            yield from ((tile.name, limit) for tile, limit in (limits | {largest: elements}).items())
        else:
            for tile, limit in (limits | {largest: large}).items():
                yield tile.name, sizes.minimum(limit, large)
            yield CUBLASLT, elements

    def _useful_tiles(self) -> list[mma.Tile]:
        """Those that the matrices can fill more than half of."""
        rows, columns = (sizes.interval(each.extent)[1] for each in (self.product.row, self.product.column))
        if max(rows, columns) <= mma.SMALL.rows:
            return [mma.SMALL]
        largest = mma.LARGE if mma.LARGE in self.tiles and columns > mma.TALL.columns else mma.TALL
        return [mma.SMALL, mma.MEDIUM] + [largest] * (largest in self.tiles and rows > mma.MEDIUM.rows)

    def _large(self) -> Size | None:
        """The number of elements above which the library is best, if it ever is."""
        body, product = self.body, self.product
        if not self.has_library:
            return None
        needs_kernel = body.results != [library.addends_of(body, product).last]
        if needs_kernel and sizes.example(product.k.extent) <= SHALLOW:
            return None
        is_copied = all(operand.copy_bytes for operand in operands_of(body, product))
        work = LARGE_WORK if is_copied else LARGE_GATHERED_WORK
        depth = product.k.extent
        large = sizes.minimum(work // sizes.maximum(depth, 1), MEDIUM_ELEMENTS)
        if needs_kernel and is_copied:
            large = sizes.maximum(large, product.batch.extent * FEW_ROWS * product.column.extent)
        # The library adds nothing to an empty sum.
        return large + self.elements * (1 - sizes.minimum(depth, 1))
