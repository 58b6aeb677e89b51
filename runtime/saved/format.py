"""The `.devir` file. docs/saved-programs.md describes its format."""

from __future__ import annotations

import io
import json
import mmap
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from devir.runtime.call.convention import CallingConvention
from devir.runtime.device import CPU, Device
from devir.runtime.errors import ArgumentError
from devir.runtime.execute.weights import Resident, padded
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import ALIGNMENT, Executable, Weight
from devir.runtime.saved import json_codec
from devir.runtime.saved.checksum import checksum_of

MAGIC = b"\x89DEVIR\r\n"
VERSION = 1

# The magic, the version, and the sizes of the manifest and of the data.
_HEADER = struct.Struct("<8sIQQ")
_CHECKSUM = struct.Struct("<I")
_PAGE = 4096


@dataclass(frozen=True)
class Extent:
    """Where a weight lies in the data."""

    offset: int
    nbytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    executable: Executable  # without its weights
    convention: CallingConvention
    threads: int | None
    weights: dict[str, Extent]


@dataclass(frozen=True)
class Contents:
    """What a program is made from. The executable's weights are `Resident`."""

    executable: Executable
    convention: CallingConvention
    threads: int | None


def write(stream: BinaryIO, contents: Contents) -> None:
    """Write from front to back, holding one weight at a time on the host."""
    checksum = 0
    for part in _parts(contents):
        stream.write(part)
        checksum = zlib.crc32(part, checksum)
    stream.write(_CHECKSUM.pack(checksum))


def _parts(contents: Contents) -> Iterator[Any]:
    pieces: list[bytes | Resident] = []
    end = 0

    def append(piece: bytes | Resident, nbytes: int) -> int:
        nonlocal end
        pieces.extend([piece, bytes(-nbytes % ALIGNMENT)])
        end += padded(nbytes)
        return end - padded(nbytes)

    residents: Mapping[str, Any] = contents.executable.weights
    extents = {}
    for digest, each in {each.digest: each for each in residents.values()}.items():
        extents[digest] = Extent(append(each, each.storage.nbytes), each.storage.nbytes, digest)
    manifest = Manifest(
        replace(contents.executable, weights={}),
        contents.convention,
        contents.threads,
        {name: extents[each.digest] for name, each in residents.items()},
    )
    encoded = json_codec.encode(manifest, lambda blob: [append(blob, len(blob)), len(blob)])
    text = json.dumps(encoded, separators=(",", ":")).encode()
    text = text.ljust(padded(_HEADER.size + len(text), _PAGE) - _HEADER.size)
    yield _HEADER.pack(MAGIC, VERSION, len(text), end)
    yield text
    for piece in pieces:
        yield piece.on_host().data if isinstance(piece, Resident) else piece


def read(stream: BinaryIO, name: str, device: Callable[[str], Device] = Device.of) -> Contents:
    """Check all of a file, which errors call `name`. Its weights are mapped if it is on disk."""
    if not stream.seekable():
        stream = io.BytesIO(stream.read())
    text_bytes, data_bytes = _verify(stream, name)
    stream.seek(_HEADER.size)
    text = stream.read(text_bytes)
    data = _data(stream, _HEADER.size + text_bytes, data_bytes)

    def part(offset: int, nbytes: int) -> Storage:
        if offset % ALIGNMENT or not 0 <= offset <= offset + nbytes <= data_bytes:
            raise json_codec.Mismatch("a part of it lies outside its data")
        return Storage(data.address + offset, nbytes, CPU, owner=data, readonly=True)

    try:
        decoder = json_codec.Decoder(lambda where: part(*where).bytes().tobytes(), device)
        manifest = decoder.decode(json.loads(text), Manifest)
        weights = {
            key: Resident(part(extent.offset, extent.nbytes), extent.sha256)
            for key, extent in manifest.weights.items()
        }
        for binding in manifest.executable.plan.bindings:
            if isinstance(binding, Weight) and binding.name not in weights:
                raise json_codec.Mismatch(f"it lacks the weight '{binding.name}'")
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(
            f"cannot read '{name}': {error}; upgrade devir, or compile the program again"
        ) from None
    return Contents(replace(manifest.executable, weights=weights), manifest.convention, manifest.threads)


def _verify(stream: BinaryIO, name: str) -> tuple[int, int]:
    """The sizes of the manifest and the data."""
    size, remedy = stream.seek(0, io.SEEK_END), "copy or save it again"
    stream.seek(0)
    header = stream.read(_HEADER.size)
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise ArgumentError(f"'{name}' is not a saved program; make one with program.save or devir compile")
    if len(header) < _HEADER.size:
        raise ArgumentError(f"'{name}' is cut short: it has only {size} bytes; {remedy}")
    _, version, text_bytes, data_bytes = _HEADER.unpack(header)
    if version > VERSION:
        raise ArgumentError(
            f"'{name}' has format version {version}, which is newer than the {VERSION} that this release "
            "reads; upgrade devir, or compile the program again"
        )
    expected = _HEADER.size + text_bytes + data_bytes + _CHECKSUM.size
    if size != expected:
        problem = "cut short" if size < expected else "damaged"
        raise ArgumentError(f"'{name}' is {problem}: it has {size:,} bytes, not {expected:,}; {remedy}")
    checksum = checksum_of(stream, size - _CHECKSUM.size)
    stream.seek(size - _CHECKSUM.size)
    if stream.read() != _CHECKSUM.pack(checksum):
        raise ArgumentError(f"'{name}' is damaged: its checksum does not match; {remedy}")
    return text_bytes, data_bytes


def _data(stream: BinaryIO, start: int, nbytes: int) -> Storage:
    if isinstance(stream, io.BytesIO):
        storage = Storage.allocate(nbytes, CPU)
        stream.readinto(storage.bytes().data)
        return storage
    mapping = np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return Storage(mapping.ctypes.data + start, nbytes, CPU, owner=mapping, readonly=True)
