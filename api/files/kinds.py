"""Tells apart the files that hold programs."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Literal

from devir.runtime.saved.format import MAGIC

Kind = Literal["ir", "exported", "saved"]


def kind_of(path: Any) -> Kind:
    """By its first bytes or else by its suffix. A pipe is not looked into, since it can be read only once."""
    head = b""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as stream:
            head = stream.read(len(MAGIC))
    suffix = os.path.splitext(os.fsdecode(path))[1].lower()
    if head == MAGIC:
        return "saved"
    if head.startswith(b"PK\3\4") or suffix == ".pt2":
        return "exported"
    return "saved" if suffix == ".devir" else "ir"
