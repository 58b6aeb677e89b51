"""The `.devir` file. docs/reference/saved-programs.md describes its format."""

from __future__ import annotations

import ctypes
import functools
import io
import json
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

from devir.runtime.call.convention import CallingConvention
from devir.runtime.device import CPU, Device
from devir.runtime.errors import ArgumentError
from devir.runtime.execute.weights import Resident, padded
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import ALIGNMENT, Executable, Weight
from devir.runtime.plan.records import record
from devir.runtime.saved import checksum, json_codec, version_1
from devir.runtime.saved.generation import Settings

MAGIC = b"\x89DEVIR\r\n"
VERSION = 2

# The magic, the version, and the sizes of the manifest and of the data.
_HEADER = struct.Struct("<8sIQQ")
_PAGE = 4096


@record("extent")
class Extent:
    """Where a weight, or the value of a piece of state, lies in the data."""

    offset: int
    nbytes: int
    sha256: str


@record("manifest")
class Manifest:
    executable: Executable  # without its weights
    conventions: dict[str, CallingConvention]
    threads: int | None
    weights: dict[str, Extent]
    states: dict[str, Extent]
    generator: Settings | None = None


@dataclass(frozen=True)
class Contents:
    """What a program is made from. In a file, the executable's weights are `Resident`."""

    executable: Executable
    # By entry. One that has none takes its plan's arguments and gives its results.
    conventions: Mapping[str, CallingConvention] = field(default_factory=dict)
    threads: int | None = None
    # The state that may differ from its first value.
    states: Mapping[str, Resident] = field(default_factory=dict)
    generator: Settings | None = None


def write(file: BinaryIO, contents: Contents) -> None:
    """Write from front to back, holding one weight at a time on the host."""
    for part in checksum.with_trailer(_parts(contents)):
        file.write(part)


def _parts(contents: Contents) -> Iterator[Any]:
    pieces: list[bytes | Resident] = []
    extents: dict[str, Extent] = {}
    end = 0

    def append(piece: bytes | Resident, nbytes: int) -> int:
        nonlocal end
        pieces.extend([piece, bytes(-nbytes % ALIGNMENT)])
        end += padded(nbytes)
        return end - padded(nbytes)

    def stored(named: Mapping[str, Any]) -> dict[str, Extent]:
        for each in named.values():
            if each.digest not in extents:
                extents[each.digest] = Extent(
                    append(each, each.storage.nbytes), each.storage.nbytes, each.digest
                )
        return {name: extents[each.digest] for name, each in named.items()}

    manifest = Manifest(
        replace(contents.executable, weights={}),
        dict(contents.conventions),
        contents.threads,
        stored(contents.executable.weights),
        stored(contents.states),
        contents.generator,
    )
    encoded = json_codec.encode(manifest, lambda blob: [append(blob, len(blob)), len(blob)])
    text = json.dumps(encoded, separators=(",", ":")).encode()
    text = text.ljust(padded(_HEADER.size + len(text), _PAGE) - _HEADER.size)
    yield _HEADER.pack(MAGIC, VERSION, len(text), end)
    yield text
    for piece in pieces:
        yield piece.on_host().data if isinstance(piece, Resident) else piece


def read(file: BinaryIO, name: str, device: Callable[[str], Device] = Device.of) -> Contents:
    """Check all of a file, which errors call `name`. Its weights are mapped if it is on disk."""
    if not file.seekable():
        file = io.BytesIO(file.read())
    version, text_bytes, data_bytes = _verify(file, name)
    file.seek(_HEADER.size)
    text = file.read(text_bytes)
    data = _data(file, _HEADER.size + text_bytes, data_bytes)

    def part(offset: int, nbytes: int) -> Storage:
        if offset % ALIGNMENT or not 0 <= offset <= offset + nbytes <= data_bytes:
            raise json_codec.Mismatch("a part of it lies outside its data")
        return Storage(data.address + offset, nbytes, CPU, owner=data, readonly=True)

    def residents(extents: Mapping[str, Extent]) -> dict[str, Any]:
        return {key: Resident(part(each.offset, each.nbytes), each.sha256) for key, each in extents.items()}

    try:
        encoded = json.loads(text)
        decoder = json_codec.Decoder(lambda where: part(*where).bytes().tobytes(), device)
        manifest = decoder.decode(version_1.upgraded(encoded) if version == 1 else encoded, Manifest)
        for binding in (each for plan in manifest.executable.entries for each in plan.bindings):
            if isinstance(binding, Weight) and binding.name not in manifest.weights:
                raise json_codec.Mismatch(f"it lacks the weight '{binding.name}'")
        executable = replace(manifest.executable, weights=residents(manifest.weights))
        states = residents(manifest.states)
        return Contents(executable, manifest.conventions, manifest.threads, states, manifest.generator)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ArgumentError(
            f"cannot read '{name}': {error}; upgrade devir, or compile the program again"
        ) from None


def _verify(file: BinaryIO, name: str) -> tuple[int, int, int]:
    """The version, and the sizes of the manifest and the data."""
    size, remedy = file.seek(0, io.SEEK_END), "copy or save it again"
    file.seek(0)
    header = file.read(_HEADER.size)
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
    summed = _HEADER.size + text_bytes + data_bytes
    part = summed if version == 1 else checksum.PART
    if size != (expected := summed + checksum.trailer_bytes(summed, part)):
        problem = "cut short" if size < expected else "damaged"
        raise ArgumentError(f"'{name}' is {problem}: it has {size:,} bytes, not {expected:,}; {remedy}")
    file.seek(summed)
    if file.read() != checksum.trailer_of(file, summed, part):
        raise ArgumentError(f"'{name}' is damaged: its checksum does not match; {remedy}")
    return version, text_bytes, data_bytes


def _data(file: BinaryIO, start: int, nbytes: int) -> Storage:
    if isinstance(file, io.BytesIO):
        storage = Storage.allocate(nbytes, CPU)
        file.readinto(storage.bytes().data)
        return storage
    # Python's own `mmap` would keep a file descriptor for as long as the program lives.
    system, length = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(start + nbytes)
    system.mmap.restype = ctypes.c_ssize_t
    address = system.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    unmap = functools.partial(system.munmap, ctypes.c_void_p(address), length)
    return Storage(address + start, nbytes, CPU, release=unmap, readonly=True)
