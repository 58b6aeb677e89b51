"""Chooses the weights that stay on a GPU, and sizes the slots through which the others pass.

The largest streamed weight of each step goes to a slot of rank 0, the next to one of rank 1, and so on. With
two slots of each rank, one is filled while the other is read.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devir.runtime.execute.weights import padded

# Pieces start at a multiple of this many channels, which keeps cuBLAS's pointers aligned.
_CHANNELS = 8
# Bounds how many steps cutting adds to a program.
_MOST_PIECES = 2048
# A piece takes at most this share of the room, and no more bytes than make a copy's latency negligible.
_PIECES_IN_ROOM, _LARGEST_PIECE = 16, 32 << 20


@dataclass(frozen=True)
class Held:
    """A weight. One that only GEMMs read, all in one way, can be cut between any of its `channels`."""

    key: str
    nbytes: int
    channels: int = 1


class Piece(NamedTuple):
    weight: Held
    start: int
    channels: int

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes // self.weight.channels * self.channels

    @property
    def room(self) -> int:
        return padded(max(self.nbytes, 1))


def cut(weight: Held, limit: int) -> list[Piece]:
    """Pieces of about equal size, of at most `limit` bytes where the channels allow."""
    if weight.nbytes <= limit:
        return [Piece(weight, 0, weight.channels)]
    most = max(limit * weight.channels // weight.nbytes // _CHANNELS, 1) * _CHANNELS
    count = -(-weight.channels // most)
    step = padded(-(-weight.channels // count), _CHANNELS)
    return [
        Piece(weight, start, min(step, weight.channels - start)) for start in range(0, weight.channels, step)
    ]


def ranked(pieces: Iterable[Piece]) -> list[Piece]:
    return sorted(pieces, key=lambda piece: -piece.room)


@dataclass
class Staging:
    """`steps` has what each step reads, once the weights are cut to `limit`."""

    steps: list[list[Piece]]
    limit: int
    depth: int
    resident: set[Piece]

    @staticmethod
    def of(uses: Sequence[Sequence[Held]], limit: int, depth: int) -> Staging:
        steps = [list(step) for use in uses for step in itertools.product(*(cut(w, limit) for w in use))]
        return Staging(steps, limit, depth, set())

    def streamed(self) -> list[list[Piece]]:
        return [ranked(piece for piece in step if piece not in self.resident) for step in self.steps]

    def slots(self) -> list[int]:
        """The bytes of a slot of each rank."""
        ranks = itertools.zip_longest(*self.streamed())
        return [max(piece.room for piece in rank if piece) for rank in ranks]

    def nbytes(self) -> int:
        return sum(piece.room for piece in self.resident) + self.depth * sum(self.slots())

    def traffic(self) -> int:
        return sum(piece.nbytes for step in self.streamed() for piece in step)

    def fill(self, room: int) -> None:
        """Keep as much as fits: first what is read most often, then what is small.

        Among equals it picks evenly from the whole program, so that uploads have other work to hide behind.
        """
        # What the step before has read is still in its slot.
        pairs = itertools.pairwise([[], *self.steps])
        reads = Counter(piece for previous, step in pairs for piece in step if piece not in previous)
        spread = {piece: f"{position:032b}"[::-1] for position, piece in enumerate(reads)}
        waiting = sorted(reads, key=lambda piece: (-reads[piece], piece.room, spread[piece]))
        before = None
        while before != len(self.resident):  # Slots shrink as weights stay, which makes room for more.
            before, free = len(self.resident), room - self.nbytes()
            for piece in waiting:
                if piece.room <= free and piece not in self.resident:
                    self.resident.add(piece)
                    free -= piece.room


def whole_bytes(uses: Sequence[Sequence[Held]]) -> int:
    return sum(padded(max(weight.nbytes, 1)) for weight in set(itertools.chain(*uses)))


def tightest(uses: Sequence[Sequence[Held]]) -> Staging:
    """It takes the least memory, and overlaps no upload with the step before."""
    return Staging.of(uses, sum(weight.nbytes for use in uses for weight in use) // _MOST_PIECES, 1)


def usual_piece(room: int) -> int:
    return min(room // _PIECES_IN_ROOM, _LARGEST_PIECE)


def choose(uses: Sequence[Sequence[Held]], room: int) -> Staging:
    """The best that fits in `room`, which is at least what `tightest` takes."""
    finest = tightest(uses).limit
    usual = max(usual_piece(room), finest)
    for limit, depth in ((usual, 2), (finest, 2), (finest, 1)):
        plain, anchored = Staging.of(uses, limit, depth), Staging.of(uses, limit, depth)
        # What cannot be cut may cost less where it is than in slots of its size.
        anchored.resident = {piece for step in plain.steps for piece in step if piece.nbytes > limit}
        if fitting := [staging for staging in (plain, anchored) if staging.nbytes() <= room]:
            break
    for staging in fitting:
        staging.fill(room)
    return min(fitting, key=Staging.traffic)
