"""What emulated kernels did with memory: the bytes that they moved, and their bank conflicts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_BANKS, _BANK_BYTES, _WIDEST = 32, 4, 16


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
    if not len(log):
        return 0
    meeting, site, lane, offset, nbytes, alignment = log.T
    # What is wider than its alignment takes several instructions, each with the same conflicts.
    piece = np.minimum(np.minimum(nbytes, alignment), _WIDEST)
    unit = np.maximum(piece, _BANK_BYTES)
    per_phase = _BANKS * _BANK_BYTES // unit
    place = _numbered(meeting, site)
    phase = _numbered(place, _earlier_equals(_numbered(place, lane)), lane // per_phase)
    _, distinct = np.unique(_numbered(phase, offset // unit), return_index=True)
    banks = _numbered(phase, offset // unit % per_phase)[distinct]
    extra = np.zeros(phase.max() + 1, np.int64)
    np.maximum.at(extra, phase[distinct], _earlier_equals(banks) * (nbytes // piece)[distinct])
    return int(extra.sum())


def _numbered(*columns: NDArray[np.int64]) -> NDArray[np.int64]:
    """A small number for each row, which equal rows share."""
    keys = np.ravel_multi_index(columns, [column.max() + 1 for column in columns])
    return np.unique(keys, return_inverse=True)[1]


def _earlier_equals(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    order = np.argsort(keys, kind="stable")
    counts = np.empty_like(keys)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts
