"""The register-blocked inner loop of every matrix product. One copy of each variant serves all kernels."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from devir.dialect import sizes
from devir.dialect.sizes import Size
from devir.lowering.cpu.code import KernelModule
from devir.lowering.cpu.target import Target
from devir.lowering.kernel.code import Buffer, Code
from devir.lowering.kernel.lanes import Lanes
from devir.lowering.kernel.pointers import Pointer
from devir.runtime.dtypes import DType

# Each row takes a general register for its address.
MAX_ROWS = 8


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


@dataclass(frozen=True)
class Product:
    """`result[r, :] (+)= sum(left[s, r][k * left_step] * right[s * depth + k, :])` over all `s` and `k`.

    `left` holds the address of each row in each of `segments`, MAX_ROWS to a segment, so rows can lie
    anywhere. Steps and strides count elements. With each `k` it prefetches `upcoming_step` more bytes.
    """

    left: Pointer
    left_step: Lanes | int
    right: Pointer
    right_stride: Lanes | int
    segments: Lanes | int
    depth: Lanes | int
    result: Pointer
    result_stride: Lanes | int
    accumulates: Lanes | int
    upcoming: Pointer
    upcoming_step: Lanes | int


def multiply(
    module: KernelModule,
    code: Code,
    rows: Lanes,
    possible_rows: Iterable[int],
    width: int,
    left: DType,
    product: Product,
) -> None:
    for count in possible_rows:
        name = f"tile_{count}x{width}_{left}_{product.right.dtype}"
        if name not in module:
            _define(module, name, count, width, left, product)
        with code.when(rows.eq(count)):
            code.call(name, *vars(product).values())


def _define(module: KernelModule, name: str, rows: int, width: int, left: DType, model: Product) -> None:
    kinds = [
        Buffer(v.dtype, exclusive=False) if isinstance(v, Pointer) else DType.int64
        for v in vars(model).values()
    ]
    with module.function(name, kinds, inline=False) as code:
        table, left_step, right, right_stride, segments, depth, result, result_stride, *rest = code.arguments
        accumulates, upcoming, upcoming_step = rest
        dtype = result.dtype
        sums = [code.variable(code.constant(0, dtype).spread(width)) for _ in range(rows)]
        with code.when(accumulates.ne(0)):
            for row, total in enumerate(sums):
                total.set((result + result_stride * row).load(width))
        with code.loop(0, segments) as segment:
            starts = [Pointer.at(table[segment * MAX_ROWS + row], left) for row in range(rows)]
            with code.loop(0, depth) as k:
                position = segment * depth + k
                columns = (right + position * right_stride).load(width).cast(dtype)
                ahead = upcoming.to(DType.uint8) + position * upcoming_step
                ahead.prefetch()
                (ahead + 64).prefetch()
                for start, total in zip(starts, sums, strict=True):
                    total.set(columns.fma(start[k * left_step].cast(dtype), total.get()))
        for row, total in enumerate(sums):
            (result + result_stride * row).store(total.get())
