"""Which elements of `mma`'s matrices each lane holds.

`a` is 16 rows by 8 words of depth, `b` is 8 words of depth by 8 columns, and `c` is 16 by 8 sums. A word is
32 bits of neighbours along the depth, the first in the low bits: two 16-bit floats, or one tf32.
"""

from __future__ import annotations

from typing import TypeVar

from devir.lowering.codegen.value import Value

Lane = TypeVar("Lane", int, Value)


def a_position(lane: Lane, register: int) -> tuple[Lane, Lane]:
    """The row, and the word of depth, of each of 4 registers."""
    return (lane >> 2) + 8 * (register % 2), (lane & 3) + 4 * (register // 2)


def b_position(lane: Lane, register: int) -> tuple[Lane, Lane]:
    """The word of depth, and the column, of each of 2 registers."""
    return (lane & 3) + 4 * register, lane >> 2


def c_position(lane: Lane, register: int) -> tuple[Lane, Lane]:
    """The row and the column of each of 4 registers."""
    return (lane >> 2) + 8 * (register // 2), (lane & 3) * 2 + register % 2
