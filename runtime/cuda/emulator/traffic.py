"""What emulated kernels did with memory: the bytes that they moved, and their bank conflicts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from devir.runtime.cuda.emulator.state import MAX_SHARED_BYTES, WARP

_BANKS, _BANK_BYTES, _WIDEST = 32, 4, 16
# The log is taken in parts of about this size, which is much faster than all at once.
_CACHED_ROWS = 4096
_PHASES, _MOST_WORDS = _WIDEST // _BANK_BYTES, MAX_SHARED_BYTES // _BANK_BYTES


@dataclass
class Traffic:
    global_bytes: int = 0  # that threads read and wrote, as if there were no cache
    bank_conflicts: int = 0  # the passes over shared memory beyond one for each phase of an instruction


# If it is set, each launch that this thread runs adds an item.
LAUNCHES: ContextVar[list[Traffic] | None] = ContextVar("launches", default=None)


@contextlib.contextmanager
def counting() -> Iterator[list[Traffic]]:
    launches: list[Traffic] = []
    token = LAUNCHES.set(launches)
    try:
        yield launches
    finally:
        LAUNCHES.reset(token)


def bank_conflicts(log: NDArray[np.int64]) -> int:
    """Of the accesses that native/memory.ll logs.

    Between two meetings of a warp, the nth access of each lane at one site counts as one instruction. The
    hardware serves it in phases of 128 bytes: all lanes for 4 bytes each, 16 lanes for 8, and 8 lanes for 16.
    A phase takes as many passes as the most different words that it needs of one bank.
    """
    cuts = np.searchsorted(log[:, 0], log[::_CACHED_ROWS, 0])
    return sum(_conflicts(part) for part in np.split(log, cuts) if len(part))


def _conflicts(log: NDArray[np.int64]) -> int:
    meeting, site, lane, offset, nbytes, alignment = log.T.copy()
    # What is wider than its alignment takes several instructions, each with the same conflicts.
    piece = np.minimum(np.minimum(nbytes, alignment), _WIDEST)
    unit = np.maximum(piece, _BANK_BYTES)
    per_phase, word = _BANKS * _BANK_BYTES // unit, offset // unit
    place = (meeting - meeting[0]) * (site.max() + 1) + site
    order = np.argsort(place, kind="stable")  # Within a meeting, the log goes by lane and then by time.
    nth, instruction = np.empty_like(order), np.empty_like(order)
    nth[order] = _places_in_runs(place[order] * WARP + lane[order])
    # The nth instruction of a place takes the number of that place's nth row.
    instruction[order] = np.arange(len(log)) - _places_in_runs(place[order])
    phase = (instruction + nth) * _PHASES + lane // per_phase
    needs = (phase * _BANKS + word % per_phase) * _MOST_WORDS + word
    needs, rows = np.unique(needs, return_index=True)
    extra = _places_in_runs(needs // _MOST_WORDS) * (nbytes // piece)[rows]
    return int(np.maximum.reduceat(extra, np.flatnonzero(_places_in_runs(phase[rows]) == 0)).sum())


def _places_in_runs(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each key, how many equal ones come directly before it."""
    positions = np.arange(len(keys))
    starts = np.where(np.diff(keys, prepend=-1) != 0, positions, 0)
    return positions - np.maximum.accumulate(starts)
