"""`devir.load`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from devir.runtime.device import Device, DeviceType
from devir.runtime.errors import ArgumentError
from devir.runtime.files import path_text
from devir.runtime.program import Program
from devir.runtime.saved import format
from devir.runtime.saved.generation import Settings

if TYPE_CHECKING:
    from devir.runtime.generation.generator import Generator


def load(
    path: str | os.PathLike[str], device_map: Mapping[Any, Any] | None = None, *, threads: int | None = None
) -> Program:
    """The program that `Program.save` wrote. It holds native code: trust it as you would a shared library.

    Args:
        path: A `.devir` file. Its weights are mapped, so replace it rather than write into it while in use.
        device_map: Moves the program between GPUs, as in `{"cuda:0": "cuda:1"}`. A bare "cuda" as the
            destination is the default ordinal.
        threads: The most CPU threads that a call uses. The default is what the program was compiled with.
    """
    program = read_program(path, device_map, threads)
    for kind, code in program._executor.executable.code.items():
        DeviceType.of(kind).backend.check(code)
    return program


def read_program(path: Any, device_map: Mapping[Any, Any] | None, threads: int | None) -> Program:
    """As `load`, but the code may be for another CPU."""
    path, moves = path_text(path), _moves(device_map)
    used: dict[str, Device] = {}

    def device(name: str) -> Device:
        if name not in used:
            used[name] = moves.get(name) or Device.of(name)
        return used[name]

    try:
        with open(path, "rb") as file:
            contents = format.read(file, path, device)
    except OSError as error:
        raise ArgumentError(f"cannot read '{path}': {error.strerror or error}") from None
    if unused := moves.keys() - used.keys():
        raise ArgumentError(
            f"device_map names {min(unused)}, which '{path}' does not use; it uses {', '.join(used) or 'cpu'}"
        )
    contents = contents if threads is None else replace(contents, threads=threads)
    return Program(contents) if contents.generator is None else generator_of(contents, contents.generator)


def generator_of(contents: format.Contents, settings: Settings) -> Generator:
    # Other programs start sooner without these.
    from devir.runtime.generation.generator import Generator
    from devir.runtime.generation.whisper import WhisperGenerator

    return (Generator if settings.whisper is None else WhisperGenerator)(contents, settings)


def _moves(device_map: Mapping[Any, Any] | None) -> dict[str, Device]:
    if not isinstance(device_map, Mapping | None):
        raise ArgumentError(f"device_map={device_map!r} is not valid; use a dict like {{'cuda:0': 'cuda:1'}}")
    moves = {}
    for pair in (device_map or {}).items():
        source, target = (Device.of(each) for each in pair)
        if source.type != target.type:
            raise ArgumentError(
                f"cannot move a saved program from {source} to {target}, since its kernels are for "
                f"{source.type}; compile it again with device='{target}'"
            )
        moves[str(source)] = target.resolved()
    return moves
