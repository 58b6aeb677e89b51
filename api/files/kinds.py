"""Tells apart the files that hold programs, and names those that hold something else."""

from __future__ import annotations

import contextlib
import json
import os
import re
import zipfile
from typing import Any, Literal

from devir.runtime.errors import ArgumentError
from devir.runtime.saved.format import MAGIC

Kind = Literal["ir", "exported", "saved"]

_EXPORT = "save the PyTorch model with torch.export.save, and give that .pt2 file"
_CHECKPOINT = "a PyTorch checkpoint or another pickle", f"load it in Python, then {_EXPORT}"
# By their first bytes, each with the remedy.
_OTHERS = {
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": ("an ONNX model", _EXPORT),
    rb"GGUF": ("a GGUF model", _EXPORT),
    rb"....TFL3": ("a TensorFlow Lite model", _EXPORT),
    rb"\x89HDF": ("an HDF5 file", _EXPORT),
    rb'....\0\0\0\0\{["\s}]': ("a safetensors file, which has only weights", _EXPORT),
    rb"\x80[\x02-\x05]": _CHECKPOINT,
    rb"\x93NUMPY": ("a NumPy array", "give the program first, and then its inputs"),
    rb"\x7fELF": ("an executable or an object file", "give the file that it was made from"),
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd": ("a compressed file", "unpack it first"),
}
# Zip archives, by the end of a member's name. The first that fits counts.
_ARCHIVES = {
    "/constants.pkl": ("a TorchScript model", _EXPORT),
    "/data.pkl": _CHECKPOINT,
    ".npy": ("an archive of NumPy arrays", "give the program first, and then its inputs"),
    "model.weights.h5": ("a Keras model", _EXPORT),
}


def kind_of(path: Any) -> Kind:
    """By its first bytes or else by its suffix. A pipe is not looked into, since it can be read only once."""
    head = b""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as stream:
            head = stream.read(512)
    suffix = os.path.splitext(os.fsdecode(path))[1].lower()
    if head.startswith(MAGIC):
        return "saved"
    if other := _other_kind(path, head, suffix):
        raise ArgumentError(f"'{os.fsdecode(path)}' is {other[0]}, which devir cannot run; {other[1]}")
    if head.startswith(b"PK\3\4") or suffix == ".pt2":
        return "exported"
    return "saved" if suffix == ".devir" else "ir"


def _other_kind(path: Any, head: bytes, suffix: str) -> tuple[str, str] | None:
    if head.startswith(b"PK\3\4"):
        names: list[str] = []
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:  # Its reader reports damage.
            names = archive.namelist()
        return next(
            (kind for end, kind in _ARCHIVES.items() if any(name.endswith(end) for name in names)), None
        )
    for start, kind in _OTHERS.items():
        if re.match(start, head, re.DOTALL):
            return kind
    if head and suffix in (".onnx", ".py"):
        return "an ONNX model" if suffix == ".onnx" else "Python source", _EXPORT
    if suffix not in (".pt2", ".devir") and _is_binary(head):
        return "a binary file of an unknown kind", "give MLIR text or bytecode, a .pt2 file or a .devir file"
    return None


def _is_binary(head: bytes) -> bool:
    """MLIR's bytecode and text with a few stray bytes are not."""
    text = head.decode(json.detect_encoding(head), errors="replace")
    return (
        not head.startswith(b"ML\xefR")
        and len(re.findall(r"[\x00-\x08\x0e-\x1f]", text)) > 4 + len(text) / 50
    )
