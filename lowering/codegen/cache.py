"""Keeps compiled kernels on disk. An entry is one file: a SHA-256 of its key and content, then the content.

Entries appear by renaming, so processes need no lock. Whatever goes wrong with the folder costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from devir import dialect, lowering, runtime
from devir.dialect.mlir import ir
from devir.runtime.errors import ArgumentError
from devir.runtime.files import replacing
from devir.runtime.saved import json_codec
from devir.runtime.units import parse_bytes

DEFAULT_SIZE = "512MiB"
# Every write lists the folder.
MAX_ENTRIES = 4096
# Of the scratch file that a killed process left.
_ABANDONED_SECONDS = 3600

Record = TypeVar("Record")


def cached(build: Callable[[], bytes], *inputs: str | ir.Operation) -> bytes:
    """What `build` returns, which must follow from `inputs` and the compiler's own code alone."""
    folder, limit = _folder(), _limit()
    if folder is None or limit == 0:
        return build()
    key = _key(inputs)
    path = folder / key.hex()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        seal, content = entry[: len(key)], entry[len(key) :]
        if seal == _seal(key, content):
            with contextlib.suppress(OSError):
                path.touch()
            return content
    content = build()
    with contextlib.suppress(OSError, ArgumentError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(str(path), durable=False) as file:
            file.write(_seal(key, content) + content)
        _trim(folder, limit)
    return content


def cached_record(cls: type[Record], build: Callable[[], Record], *inputs: str | ir.Operation) -> Record:
    """As `cached`, for a dataclass of the plan."""
    text = cached(lambda: json.dumps(json_codec.encode(build(), bytes.hex)).encode(), *inputs)
    return json_codec.Decoder(bytes.fromhex).decode(json.loads(text), cls)


def _folder() -> Path | None:
    return (base := root()) and base / "kernels"


def root() -> Path | None:
    if stated := os.environ.get("DEVIR_CACHE_DIR"):
        return Path(os.path.expanduser(stated))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "devir")
    return None


def _limit() -> int:
    try:
        return parse_bytes(os.environ.get("DEVIR_CACHE_SIZE") or DEFAULT_SIZE)
    except ArgumentError as error:
        raise ArgumentError(f"DEVIR_CACHE_SIZE: {error}") from None


def _key(inputs: tuple[str | ir.Operation, ...]) -> bytes:
    key = hashlib.sha256(_compiler_digest())
    for each in inputs:
        # The text has no locations, so a model that moved to other lines or files finds its kernels.
        text = each if isinstance(each, str) else each.get_asm(print_generic_op_form=True)
        key.update(hashlib.sha256(text.encode()).digest())
    return key.digest()


def _seal(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + content).digest()


@functools.cache
def _compiler_digest() -> bytes:
    """The source counts as well as the versions, since it changes between releases."""
    versions = [importlib.metadata.version(name) for name in ("devir", "llvmlite", "torch-mlir")]
    digest = hashlib.sha256(repr(versions).encode())
    for package in (dialect, lowering, runtime):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            with contextlib.suppress(FileNotFoundError):  # a stale link of an editable install
                digest.update(source.read_bytes())
    return digest.digest()


def _trim(folder: Path, limit: int) -> None:
    """Remove the entries that were used longest ago."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            status = path.stat()
            if re.fullmatch("[0-9a-f]{64}", path.name):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif path.name.startswith(".devir-") and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        total += size
        if total > limit or count >= MAX_ENTRIES:
            path.unlink(missing_ok=True)
            total -= size
