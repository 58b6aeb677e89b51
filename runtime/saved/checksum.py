"""The CRC-32s that end a file. There is one for each part, so that several threads can check them."""

from __future__ import annotations

import io
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from devir.runtime.cpu.threads import thread_count
from devir.runtime.parallel import map_in_threads

PART = 8 << 20
# Small enough to stay in the cache between being read and being summed.
_CHUNK = 256 << 10
_MOST_THREADS = 8


def trailer_bytes(nbytes: int, part: int = PART) -> int:
    return 4 * -(-nbytes // part)


def with_trailer(pieces: Iterable[Any]) -> Iterator[Any]:
    """The pieces of a file, and then their sums."""
    sums: list[int] = []
    room = 0
    for piece in pieces:
        yield piece
        rest = memoryview(piece)
        while rest:
            if room == 0:
                sums, room = [*sums, 0], PART
            taken, rest = rest[:room], rest[room:]
            sums[-1], room = zlib.crc32(taken, sums[-1]), room - len(taken)
    yield struct.pack(f"<{len(sums)}I", *sums)


def trailer_of(file: BinaryIO, nbytes: int, part: int = PART) -> bytes:
    """For the first `nbytes`. They are read, not mapped, so as not to count as this process's memory."""

    def read(start: int, count: int) -> bytes:
        if isinstance(file, io.BytesIO):
            return file.getvalue()[start : start + count]  # `getbuffer` would copy it all.
        return os.pread(file.fileno(), count, start)

    def sum_part(first: int) -> bytes:
        total, end = 0, min(first + part, nbytes)
        for start in range(first, end, _CHUNK):
            total = zlib.crc32(read(start, min(_CHUNK, end - start)), total)
        return struct.pack("<I", total)

    threads = min(thread_count(None), _MOST_THREADS)
    return b"".join(map_in_threads(threads, sum_part, range(0, nbytes, part)))
