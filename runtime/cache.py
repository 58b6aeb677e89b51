"""devir's cache on disk. An entry is one file, named by 32 bytes in hexadecimal.

Entries appear by renaming, so processes need no lock. Whatever goes wrong with a folder costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import time
from pathlib import Path
from typing import Any

from devir.runtime.errors import ArgumentError
from devir.runtime.files import replacing
from devir.runtime.units import parse_bytes

# Every write lists the folder.
MAX_ENTRIES = 4096
# Of the scratch file that a killed process left.
_ABANDONED_SECONDS = 3600


def root() -> Path | None:
    if stated := os.environ.get("DEVIR_CACHE_DIR"):
        return Path(os.path.expanduser(stated))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "devir")
    return None


class Folder:
    def __init__(self, path: Path, limit: int) -> None:
        self._path, self.limit = path, limit

    @staticmethod
    def named(name: str, default_size: str) -> Folder | None:
        """None if the cache is turned off."""
        try:
            limit = parse_bytes(os.environ.get("DEVIR_CACHE_SIZE") or default_size)
        except ArgumentError as error:
            raise ArgumentError(f"DEVIR_CACHE_SIZE: {error}") from None
        return Folder(base / name, limit) if (base := root()) and limit else None

    def get(self, key: bytes) -> bytes | None:
        """What `put` stored, if it is whole."""
        try:
            entry = self.path_of(key).read_bytes()
        except OSError:
            return None
        self.touch(key)
        seal, content = entry[: len(key)], entry[len(key) :]
        return content if seal == _seal(key, content) else None

    def put(self, key: bytes, content: bytes) -> None:
        self.write(key, _seal(key, content) + content)
        with contextlib.suppress(OSError):
            self._trim()

    def path_of(self, key: bytes) -> Path:
        return self._path / key.hex()

    def write(self, key: bytes, content: Any) -> None:
        """Without a seal, for content that its reader checks."""
        with contextlib.suppress(OSError, ArgumentError):
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(str(self.path_of(key)), durable=False) as file:
                file.write(content)

    def touch(self, key: bytes) -> bool:
        """Count an entry as used now, and say whether there is one."""
        with contextlib.suppress(OSError):
            os.utime(self.path_of(key))
            return True
        return False

    def remove(self, key: bytes) -> None:
        with contextlib.suppress(OSError):
            self.path_of(key).unlink()

    def _trim(self) -> None:
        """Remove the entries that were used longest ago."""
        entries = []
        for path in self._path.iterdir():
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                status = path.stat()
                if re.fullmatch("[0-9a-f]{64}", path.name):
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif path.name.startswith(".devir-") and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        total = 0
        for count, (_, size, path) in enumerate(sorted(entries, reverse=True)):
            total += size
            if total > self.limit or count >= MAX_ENTRIES:
                path.unlink(missing_ok=True)
                total -= size


def key_of(*texts: str) -> bytes:
    """For what follows from `texts` and from the compiler's own code."""
    key = hashlib.sha256(_compiler_digest())
    for text in texts:
        key.update(hashlib.sha256(text.encode(errors="surrogatepass")).digest())
    return key.digest()


def _seal(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + content).digest()


@functools.cache
def _compiler_digest() -> bytes:
    """The source counts as well as the versions, since it changes between releases."""
    versions = [importlib.metadata.version(name) for name in ("devir", "llvmlite", "torch-mlir")]
    digest = hashlib.sha256(repr(versions).encode())
    walked = os.walk(Path(__file__).parents[1], followlinks=True)
    for source in sorted(
        Path(folder, name) for folder, _, names in walked for name in names if name.endswith(".py")
    ):
        with contextlib.suppress(FileNotFoundError):  # a stale link of an editable install
            digest.update(source.read_bytes())
    return digest.digest()
