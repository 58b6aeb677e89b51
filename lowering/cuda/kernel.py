"""What the launcher asks of the kernels for a region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from devir.dialect import sizes
from devir.dialect.sizes import Size
from devir.lowering.cuda.code import THREADS
from devir.lowering.cuda.scope import GpuScope
from devir.lowering.kernel.pointers import Pointer
from devir.runtime.dtypes import DType


@dataclass(frozen=True, eq=False)
class Scratch:
    """A buffer that passes from one stage to later ones."""

    dtype: DType
    count: Size


@dataclass(frozen=True)
class Stage:
    """One launch. Its code must cover all its work with any number of blocks, of which `blocks` is best.

    It writes its scope's `output`, which is `writes` or else the region's result. `emit` is also given the
    buffers `reads`.
    """

    blocks: Size
    emit: Callable[[GpuScope, list[Pointer]], None]
    writes: Scratch | None = None
    reads: Sequence[Scratch] = ()


def blocks_for(threads: Size) -> Size:
    return sizes.ceildiv(threads, THREADS)
