"""Keeps compiled kernels on disk."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TypeVar

from devir.dialect.mlir import ir
from devir.runtime.cache import Folder, key_of
from devir.runtime.saved import json_codec

DEFAULT_SIZE = "512MiB"

Record = TypeVar("Record")


def cached(build: Callable[[], bytes], *inputs: str | ir.Operation) -> bytes:
    """What `build` returns, which must follow from `inputs` and the compiler's own code alone."""
    folder = Folder.named("kernels", DEFAULT_SIZE)
    if folder is None:
        return build()
    # The text has no locations, so a model that moved to other lines or files finds its kernels.
    key = key_of(
        *(each if isinstance(each, str) else each.get_asm(print_generic_op_form=True) for each in inputs)
    )
    if (content := folder.get(key)) is None:
        content = build()
        folder.put(key, content)
    return content


def cached_record(cls: type[Record], build: Callable[[], Record], *inputs: str | ir.Operation) -> Record:
    """As `cached`, for a dataclass of the plan."""
    text = cached(lambda: json.dumps(json_codec.encode(build(), bytes.hex)).encode(), *inputs)
    return json_codec.Decoder(bytes.fromhex).decode(json.loads(text), cls)
