"""What the launcher asks of the kernels for a fusion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.backends.cuda.emitter import GpuEmitter
from devir.lowering.backends.cuda.function import THREADS
from devir.lowering.codegen.pointers import Pointer
from devir.runtime.dtypes import DType


@dataclass(frozen=True, eq=False)
class Scratch:
    """A buffer that passes from one stage to later ones."""

    dtype: DType
    count: Size


@dataclass(frozen=True)
class Stage:
    """One launch. Its code must cover all its work with any number of blocks, of which `blocks` is best.

    It writes its emitter's `output`, which is `writes` or else the fusion's result. `emit` is also given the
    buffers `reads`.
    """

    blocks: Size
    emit: Callable[[GpuEmitter, list[Pointer]], None]
    writes: Scratch | None = None
    reads: Sequence[Scratch] = ()


def blocks_for(threads: Size) -> Size:
    return sizes.ceildiv(threads, THREADS)
