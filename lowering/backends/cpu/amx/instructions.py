"""The AMX instructions. They work on eight tile registers, each of at most 16 rows of 16 words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from devir.lowering.codegen.function import FunctionBuilder
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value
from devir.runtime.dtypes import DType

SIDE = 16
# For each dtype of the left input, the feature and the instruction. Against bytes, the weight's are unsigned.
PRODUCTS = {
    DType.bfloat16: ("amx-bf16", "llvm.x86.tdpbf16ps"),
    DType.int8: ("amx-int8", "llvm.x86.tdpbsud"),
    DType.uint8: ("amx-int8", "llvm.x86.tdpbuud"),
}
# Where the configuration has each register's bytes in a row, and its rows.
_WIDTHS, _HEIGHTS = 16, 48


@dataclass(frozen=True)
class TileRegister:
    """Strides count words."""

    code: FunctionBuilder
    number: int

    @property
    def _operand(self) -> Value:
        return self.code.constant(self.number, DType.int8)

    def zero(self) -> None:
        self.code.call("llvm.x86.tilezero", self._operand)

    def load(self, first: Pointer, stride: Value | int, is_reused: bool = True) -> None:
        """What is not reused soon leaves the first-level cache to the rest."""
        name = "llvm.x86.tileloadd64" if is_reused else "llvm.x86.tileloaddt164"
        self.code.call(name, self._operand, first, stride * 4)

    def store(self, first: Pointer, stride: Value | int) -> None:
        self.code.call("llvm.x86.tilestored64", self._operand, first, stride * 4)

    def add_product(self, dtype: DType, left: TileRegister, right: TileRegister) -> None:
        self.code.call(PRODUCTS[dtype][1], self._operand, left._operand, right._operand)


def configure(code: FunctionBuilder, shapes: Sequence[tuple[Value | int, int]]) -> None:
    """Gives each register its rows, and its words in a row."""
    table = code.stack(DType.uint8, 64)
    table.store(code.constant(0, DType.uint8).spread(64))
    table[0] = 1  # the palette
    for number, (rows, words) in enumerate(shapes):
        table[_WIDTHS + 2 * number], table[_HEIGHTS + number] = 4 * words, rows
    code.call("llvm.x86.ldtilecfg", table)


def release(code: FunctionBuilder) -> None:
    """The operating system need then not save the registers."""
    code.call("llvm.x86.tilerelease")
