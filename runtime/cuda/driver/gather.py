"""The kernel that makes a view dense on a real GPU. It is PTX, since the runtime has no compiler."""

from __future__ import annotations

import math
from array import array

from devir.runtime.cuda.driver.interface import Geometry
from devir.runtime.memory.layout import StridedView

NAME = "devir_gather"
THREADS = 256


def arguments(target: int, source: int, view: StridedView) -> tuple[int, int, array[int], Geometry]:
    """The kernel's rank and word size, its parameters, and its geometry. Each thread moves one word."""
    dimensions = [
        (size, stride * view.itemsize)
        for size, stride in zip(reversed(view.shape), reversed(view.strides), strict=True)
        if size > 1
    ]
    word = math.gcd(source, view.itemsize)
    if word < view.itemsize:  # The elements are not aligned, so each moves in parts.
        dimensions.insert(0, (view.itemsize // word, word))
    count = math.prod(size for size, _ in dimensions)
    parameters = array("q", [target, source, count, *(number for pair in dimensions for number in pair)])
    return len(dimensions), word, parameters, Geometry(-(-count // THREADS), THREADS)


def ptx(rank: int, word: int) -> str:
    """Its parameters end with a size and a stride in bytes for each dimension, innermost first."""
    names = [
        "target",
        "source",
        "count",
        *(f"{what}{dim}" for dim in range(rank) for what in ("size", "step")),
    ]
    dimensions = "".join(
        f"""
  ld.param.u64 %size, [size{dim}];
  ld.param.u64 %step, [step{dim}];
  rem.u64 %position, %index, %size;
  div.u64 %index, %index, %size;
  mad.lo.s64 %source, %position, %step, %source;"""
        for dim in range(rank)
    )
    return f""".version 7.0
.target sm_70
.address_size 64
.visible .entry {NAME}({", ".join(f".param .u64 {name}" for name in names)})
{{
  .reg .pred %beyond;
  .reg .b32 %block, %thread;
  .reg .b64 %target, %source, %count, %index, %size, %step, %position, %value;
  mov.u32 %block, %ctaid.x;
  mov.u32 %thread, %tid.x;
  cvt.u64.u32 %index, %thread;
  mad.wide.u32 %index, %block, {THREADS}, %index;
  ld.param.u64 %count, [count];
  setp.ge.u64 %beyond, %index, %count;
  @%beyond ret;
  ld.param.u64 %target, [target];
  ld.param.u64 %source, [source];
  mad.lo.s64 %target, %index, {word}, %target;{dimensions}
  ld.u{8 * word} %value, [%source];
  st.u{8 * word} [%target], %value;
  ret;
}}
"""
