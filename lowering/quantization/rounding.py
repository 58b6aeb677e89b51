"""Rounds a weight to blocks of small integers. It needs no calibration data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.ops.quantized.blocks import GROUP_STEP, BlockFormat
from devir.runtime import interrupts
from devir.runtime.dtypes import DType

# For each number of bits, the groups in order of preference. With each, the scales add at most a tenth.
GROUPS = {8: (128, 64, *range(40, 257, GROUP_STEP)), 4: tuple(range(80, 257, GROUP_STEP))}
# The elements that are rounded at a time, so that the temporaries stay in the cache.
CHUNK = 1 << 16
# Beyond this, the span of a group could overflow.
LARGEST = 1e37
# It keeps a scaled float16 input from underflowing.
LEAST_COLUMN_SCALE = 2.0**-8


def format_for(bits: int, depth: int) -> BlockFormat:
    """The first whose scales and padding add at most a tenth. One that needs no padding is preferred."""
    if depth < min(GROUPS[bits]):
        return BlockFormat(bits, -(-depth // GROUP_STEP) * GROUP_STEP)
    formats = (BlockFormat(bits, group) for group in GROUPS[bits])
    allowed = depth * bits * 11
    return min(
        formats,
        key=lambda form: (max(form.blocks(depth) * form.words * 320, allowed), depth % form.group > 0),
    )


def column_scales(weights: Sequence[Data]) -> Data:
    """How large each column of these matrices is against the rest of its rows, up to 1, in bfloat16.

    A column of small weights often meets large inputs. Dividing it by its scale keeps it from rounding away.
    """
    squares = np.zeros(weights[0].shape[-1])
    for _, part in itertools.chain.from_iterable(map(_chunks, weights)):
        with np.errstate(all="ignore"):
            part = np.square(part.reshape(-1, part.shape[-1]))
            means = part.mean(1, keepdims=True)
            squares += (part / means).sum(0, where=(means > 0) & (means < np.inf))
    return convert(
        np.sqrt((squares + 1e-30) / (squares.max() + 1e-30)).clip(LEAST_COLUMN_SCALE), DType.bfloat16
    )


def _chunks(weight: Data) -> Iterator[tuple[slice, Data]]:
    step = max(CHUNK // weight[0].size, 1)
    for start in range(0, len(weight), step):
        interrupts.poll()
        yield slice(start, start + step), convert(weight[start : start + step], DType.float32)


def rounded(weight: Data, form: BlockFormat, columns: Data | None = None) -> Data | None:
    """Its last dimension, divided by `columns`, as rows of blocks. None if no scale can reach an element."""
    depth, blocks = weight.shape[-1], form.blocks(weight.shape[-1])
    rows = np.empty((*weight.shape[:-1], blocks * form.words), np.int32)
    for place, part in _chunks(weight):
        with np.errstate(over="ignore"):
            part = part if columns is None else part / convert(columns, DType.float32)
        if missing := blocks * form.group - depth:
            part = np.pad(part, [*[(0, 0)] * (part.ndim - 1), (0, missing)], "edge")
        groups = part.reshape(*part.shape[:-1], blocks, form.group)
        starts = np.arange(0, part.shape[-1], form.group)  # `reduceat` is twice as fast as `groups.min`.
        least, greatest = np.minimum.reduceat(part, starts, -1), np.maximum.reduceat(part, starts, -1)
        if not (least.min() > -LARGEST and greatest.max() < LARGEST):
            return None
        top = (1 << form.bits) - 1
        offsets = _bfloat16(least, upwards=False)
        scales = _bfloat16(np.maximum((greatest - offsets) / top, np.finfo(np.float32).tiny), upwards=True)
        codes = np.rint((groups - offsets[..., None]) / scales[..., None])
        rows[place] = form.pack(codes.astype(np.uint8), scales, offsets)
    return rows


def _bfloat16(values: Data, upwards: bool) -> Data:
    """Float32 values, rounded in one direction."""
    away_from_zero = np.where((values > 0) == upwards, np.int32(0xFFFF), np.int32(0))
    return ((values.view(np.int32) + away_from_zero) & -0x10000).view(np.float32)
