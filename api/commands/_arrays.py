"""Reads and writes NumPy's .npy and .npz files. Pickled data is never loaded."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devir.console import writing
from devir.runtime.errors import ArgumentError


def read_arrays(path: str) -> NDArray[Any] | dict[str, NDArray[Any]]:
    """The array of a .npy file, or those of a .npz file by name. The content tells which it is."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read '{path}': {error.strerror}") from None
    if not content.startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
        raise ArgumentError(f"'{path}' is not a .npy or .npz file; write it with numpy.save or numpy.savez")
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        arrays = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and Python's parser raise
        if "allow_pickle" in str(error):
            raise ArgumentError(f"'{path}' holds pickled objects, which can run code; save numbers") from None
        raise ArgumentError(f"'{path}' is damaged; write it again ({error})") from None
    if isinstance(arrays, dict) and not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ArgumentError(f"'{path}' holds files that are not arrays; write it with numpy.savez")
    return arrays


def check_outputs(paths: Sequence[str], count: int) -> None:
    if paths and not _is_archive(paths) and (len(paths) != count or any(_is_archive([p]) for p in paths)):
        raise ArgumentError(
            f"the program has {count} result{'s' * (count != 1)}; give -o one .npy file each, or one .npz"
        )
    if len(set(paths)) < len(paths):
        raise ArgumentError("two results would go to the same file; give each -o its own")


def write_arrays(paths: Sequence[str], arrays: Sequence[NDArray[Any]], names: Sequence[str]) -> None:
    """The formats have no bfloat16, so it is written as float32, which holds it exactly."""
    arrays = [array.astype(np.float32) if array.dtype.name == "bfloat16" else array for array in arrays]
    for position, path in enumerate(paths):
        content = io.BytesIO()  # NumPy cannot write to a pipe
        if _is_archive(paths):
            _write_archive(content, arrays, names)
        else:
            np.save(content, arrays[position], allow_pickle=False)
        with writing(path) as file:
            file.write(content.getbuffer())


def _write_archive(file: io.BytesIO, arrays: Sequence[NDArray[Any]], names: Sequence[str]) -> None:
    """As `numpy.savez` does, which cannot take a name such as "file"."""
    keyed = {name: array for name, array in zip(names, arrays, strict=True) if name}
    keyed |= {f"arr_{position}": array for position, array in enumerate(arrays)}
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in keyed.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _is_archive(paths: Sequence[str]) -> bool:
    return len(paths) == 1 and paths[0].lower().endswith(".npz")
