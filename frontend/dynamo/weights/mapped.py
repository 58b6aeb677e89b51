"""Notices writes to private mappings of files, where `from_pretrained` and `torch.load` may leave weights.

Linux replaces such a page by an anonymous one at its first write, which /proc/self/pagemap shows.
"""

from __future__ import annotations

import mmap
import os
import resource
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_ENTRY_BYTES = 8
# The top three bits of a page's entry say whether it is present, swapped out, and a file's.
_STATE_SHIFT, _OF_FILE = 61, 1


class Mapping(NamedTuple):
    addresses: range
    path: str


def private_mappings() -> Iterator[Mapping]:
    with open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            bounds, permissions, _, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
            if permissions.endswith("p") and inode != "0":
                yield Mapping(range(*(int(bound, 16) for bound in bounds.split("-"))), *path)


class MappedSpans:
    """Ranges of addresses within one mapping. Making it raises OSError if they cannot be watched."""

    def __init__(self, path: str, spans: Sequence[range]) -> None:
        self._path, self._version = path, _version(path)
        pages = [range(span.start // mmap.PAGESIZE, -(-span.stop // mmap.PAGESIZE)) for span in spans]
        self._pages = range(min(each.start for each in pages), max(each.stop for each in pages))
        self._parts = [slice(each.start - self._pages.start, each.stop - self._pages.start) for each in pages]
        self._faults_when_clean: object = None

    def written(self) -> list[int]:
        """The positions of the spans that may no longer hold what the file held when this was made."""
        try:
            if _version(self._path) == self._version:
                return self._copied()
        except OSError:
            pass
        return list(range(len(self._parts)))

    def _copied(self) -> list[int]:
        # The first write to a page is a page fault, and counting those is far quicker than reading entries.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        faults = os.getpid(), usage.ru_minflt, usage.ru_majflt
        if faults == self._faults_when_clean:
            return []
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            start, nbytes = self._pages.start * _ENTRY_BYTES, len(self._pages) * _ENTRY_BYTES
            states = np.frombuffer(os.pread(pagemap.fileno(), nbytes, start), np.uint64) >> _STATE_SHIFT
        is_copied = (states != 0) & (states & _OF_FILE == 0)
        found = (
            [at for at, part in enumerate(self._parts) if is_copied[part].any()] if is_copied.any() else []
        )
        self._faults_when_clean = None if found else faults
        return found


def _version(path: str) -> tuple[int, ...]:
    """A page that the process has not written shows what others write to the file."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns
