"""Rounds a weight to blocks of small integers. It needs no calibration data."""

from __future__ import annotations

import numpy as np

from devir.dialect.constants import Data, convert
from devir.dialect.ops.quantized.blocks import GROUP_STEP, BlockFormat
from devir.runtime import interrupts
from devir.runtime.dtypes import DType

# For each number of bits, the groups in order of preference. With each, the scales add at most a tenth.
GROUPS = {8: (64, *range(40, 257, GROUP_STEP)), 4: tuple(range(80, 257, GROUP_STEP))}
# The elements that are rounded at a time, so that the temporaries stay in the cache.
CHUNK = 1 << 16
# Beyond this, the span of a group could overflow.
LARGEST = 1e37


def format_for(bits: int, depth: int) -> BlockFormat:
    """The first whose scales and padding add at most a tenth. Short rows are one group."""
    if depth < min(GROUPS[bits]):
        return BlockFormat(bits, -(-depth // GROUP_STEP) * GROUP_STEP)
    formats = (BlockFormat(bits, group) for group in GROUPS[bits])
    return min(formats, key=lambda form: max(form.blocks(depth) * form.words * 320, depth * bits * 11))


def rounded(weight: Data, form: BlockFormat) -> Data | None:
    """Its last dimension as rows of blocks, or None if it has an element that no scale can reach."""
    depth, blocks = weight.shape[-1], form.blocks(weight.shape[-1])
    rows = np.empty((*weight.shape[:-1], blocks * form.words), np.int32)
    step = max(CHUNK // weight[0].size, 1)
    for start in range(0, len(weight), step):
        interrupts.poll()
        part = convert(weight[start : start + step], DType.float32)
        if missing := blocks * form.group - depth:
            part = np.pad(part, [*[(0, 0)] * (part.ndim - 1), (0, missing)], "edge")
        groups = part.reshape(*part.shape[:-1], blocks, form.group)
        least, greatest = groups.min(-1), groups.max(-1)
        if not (least.min() > -LARGEST and greatest.max() < LARGEST):
            return None
        top = (1 << form.bits) - 1
        offsets = _bfloat16(least, upwards=False)
        scales = _bfloat16(np.maximum((greatest - offsets) / top, np.finfo(np.float32).tiny), upwards=True)
        codes = np.rint((groups - offsets[..., None]) / scales[..., None])
        rows[start : start + step] = form.pack(codes.astype(np.uint8), scales, offsets)
    return rows


def _bfloat16(values: Data, upwards: bool) -> Data:
    """Float32 values, rounded in one direction."""
    away_from_zero = np.where((values > 0) == upwards, np.int32(0xFFFF), np.int32(0))
    return ((values.view(np.int32) + away_from_zero) & -0x10000).view(np.float32)
