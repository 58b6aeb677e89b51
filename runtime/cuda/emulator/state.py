"""What Python and the emulator's native code share. There is one `State`, so one launch runs at a time."""

from __future__ import annotations

import ctypes
import enum

WARP = 32
MAX_THREADS = 1024
# What every GPU from sm_75 on allows a block.
MAX_SHARED_BYTES = 64 << 10
# Of one thread's asynchronous copies that have not landed.
MAX_COPIES = 256
LOG_ROWS = 1 << 18
TAG_SHIFT, BIAS = 48, 1 << 47


def tagged(region: int) -> int:
    """The pointer that a kernel has for the start of a region. Region 0 is shared memory."""
    return ((region + 1) << TAG_SHIFT) + BIAS


class Failure(enum.IntEnum):
    OUT_OF_BOUNDS = 1
    WRONG_SPACE = 2
    MISALIGNED = 3
    READ_ONLY = 4
    RACE = 5
    DIVERGENCE = 6
    BAD_COPY = 7


def _words(*names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names]


class State(ctypes.Structure):
    _fields_ = (
        # The first failure.
        *_words("error", "detail", "other_detail"),
        # The launch.
        *_words("kernel", "parameters", "threads", "blocks", "regions", "global_regions", "first_input"),
        # What runs now, and where the first lane of its warp and the first warp of its block stopped.
        *_words("thread", "block", "site", "warp_place", "block_place"),
        # The time, and the times at which this warp started and the block passed a barrier.
        *_words("clock", "warp_start", "last_barrier"),
        # The counts of traffic. `meetings` grows whenever the lanes of a warp are together.
        *_words("global_bytes", "meetings", "log", "log_length"),
        *_words("queues", "host_stack"),
        ("stacks", ctypes.c_int64 * MAX_THREADS),
        # The operands and results of warp-wide instructions.
        *((name, ctypes.c_int32 * (4 * WARP)) for name in ("offered", "received", "a", "b", "c", "d")),
        # They are read 16 at a time.
        *((name, ctypes.c_int32 * (MAX_SHARED_BYTES + 16)) for name in ("write_stamps", "read_stamps")),
    )
