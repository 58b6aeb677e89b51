"""Writes the files of one exported program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from devir.c_export.header import header
from devir.c_export.tables import Tables
from devir.runtime.cpu import elf
from devir.runtime.errors import ArgumentError
from devir.runtime.execute.weights import Resident
from devir.runtime.files import replacing
from devir.runtime.interop.shim import get_include
from devir.runtime.plan import ALIGNMENT
from devir.runtime.saved.format import Contents


def write_bundle(contents: Contents, folder: Path, name: str) -> None:
    """`name` is a C identifier. No file is replaced until all are written."""
    executable = contents.executable
    if others := [str(device) for device in executable.devices() if not device.is_cpu]:
        raise ArgumentError(
            f"the program uses {', '.join(others)}; C can run only a program for the CPU alone"
        )
    code: Any = executable.code["cpu"]
    try:
        (folder / "devir").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot make the folder '{folder / 'devir'}': {error.strerror}") from None
    with contextlib.ExitStack() as stack:

        def create(path: str) -> BinaryIO:
            return stack.enter_context(replacing(str(folder / path)))

        weights: Any = executable.weights
        offsets, facts = _write_weights(
            create(f"{name}.weights"), [*weights.values(), *contents.states.values()]
        )
        places = (
            {key: offsets[each.digest] for key, each in named.items()} for named in (weights, contents.states)
        )
        tables = Tables(executable.entries, *places)
        described = tables.object_code(f"{name}_program", code.triple, facts)
        files = {
            f"{name}.o": elf.join([described, *code.kernels, code.pool], f"{name}_program"),
            f"{name}.h": header(name, tables, code).encode(),
        } | {path: Path(get_include(), path).read_bytes() for path in ("devir/shim.h", "devir/runner.h")}
        for path, content in files.items():
            file = create(path)
            file.write(content)
            file.flush()


def _write_weights(file: BinaryIO, weights: Iterable[Resident]) -> tuple[dict[str, int], list[int]]:
    """Each digest's offset; and the file's size, the sum of its words and the sum of those sums."""
    offsets, size, total, total_of_totals = {}, 0, 0, 0
    arrays = {each.digest: each.on_host() for each in weights}
    # A file with no bytes cannot be mapped.
    for digest, array in (*arrays.items(), ("", np.zeros(ALIGNMENT, np.uint8))):
        offsets[digest] = size
        for start in range(0, len(array), 1 << 20):
            chunk = array[start : start + (1 << 20)]
            words = np.pad(chunk, (0, -len(chunk) % ALIGNMENT)).view(np.uint64)
            file.write(words.data)
            running = np.cumsum(words) + np.uint64(total)
            size, total = size + words.nbytes, int(running[-1])
            total_of_totals = (total_of_totals + int(running.sum())) % 2**64
    file.flush()
    return offsets, [size, total, total_of_totals]
