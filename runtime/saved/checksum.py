"""The CRC-32 of a file, on several threads, since summing is most of the time that loading takes."""

from __future__ import annotations

import io
import os
import threading
import zlib
from typing import BinaryIO

from devir.runtime.cpu.threads import thread_count

# Small enough to stay in the cache between being read and being summed.
_CHUNK = 256 << 10
_LEAST_PART, _MOST_PARTS = 8 << 20, 8
# Polynomials have their constant term in the highest bit.
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


def checksum_of(stream: BinaryIO, nbytes: int) -> int:
    """Of the first `nbytes`. They are read, not mapped, so as not to count as this process's memory."""
    if isinstance(stream, io.BytesIO):
        return zlib.crc32(memoryview(stream.getvalue())[:nbytes])  # `getbuffer` would copy it all.
    count = max(min(nbytes // _LEAST_PART, _MOST_PARTS, thread_count(None)), 1)
    ends = [nbytes * part // count for part in range(count + 1)]
    sums, errors = [0] * count, []

    def sum_part(part: int) -> None:
        try:
            for start in range(ends[part], ends[part + 1], _CHUNK):
                chunk = os.pread(stream.fileno(), min(_CHUNK, ends[part + 1] - start), start)
                sums[part] = zlib.crc32(chunk, sums[part])
        except OSError as error:
            errors.append(error)

    helpers = [threading.Thread(target=sum_part, args=(part,)) for part in range(1, count)]
    for helper in helpers:
        helper.start()
    try:
        sum_part(0)
    finally:
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
    total = 0
    for part, checksum in enumerate(sums):
        total = _shifted(total, ends[part + 1] - ends[part]) ^ checksum
    return total


def _shifted(checksum: int, nbytes: int) -> int:
    """What is left of a checksum in that of a text with `nbytes` more: its product with x^(8 nbytes)."""
    power = _ONE >> 8
    for bit in range(nbytes.bit_length()):
        checksum = _product(checksum, power) if nbytes >> bit & 1 else checksum
        power = _product(power, power)
    return checksum


def _product(a: int, b: int) -> int:
    result = 0
    for degree in range(32):
        result ^= b if a & _ONE >> degree else 0
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return result
