"""Reads the `.pt2` files that `torch.export.save` writes."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import shutil
import tempfile
import zipfile
from typing import IO, Any

import torch
from torch.export import ExportedProgram

from devir.frontend.torch_internals import standing_in_for_classes
from devir.runtime.call.pytree import Fields
from devir.runtime.errors import ArgumentError

_GRAPH = re.compile(r"/models/[^/]+\.json$")
_CUDA = re.compile(rb'\{"type": "cuda", "index": \w+\}')
# The nests of inputs and results are JSON inside a JSON string.
_CONTAINER = re.compile(rb'\\"type\\": \\"([\w.]+)\\"')


def read_archive(path: str) -> ExportedProgram:
    # PyTorch logs a traceback for a bad file, and then raises an error that only points to the log.
    log, causes = logging.getLogger("torch.export"), []

    def keep(record: logging.LogRecord) -> bool:
        causes.append(record.exc_info[1] if record.exc_info else record.getMessage())
        return False

    log.addFilter(keep)
    try:
        with open(path, "rb") as stream, contextlib.ExitStack() as stack:
            archive = zipfile.ZipFile(stream)
            # PyTorch's own reader does not notice damaged weights.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"its part {damaged} is damaged")
            graphs = b"".join(archive.read(name) for name in archive.namelist() if _GRAPH.search(name))
            source: Any = stream
            if _CUDA.search(graphs):
                _copy_to_host(archive, source := stack.enter_context(tempfile.TemporaryFile()))
            source.seek(0)
            with standing_in_for_classes(map(bytes.decode, _CONTAINER.findall(graphs)), Fields):
                return torch.export.load(source)
    except Exception as error:
        raise ArgumentError(
            f"cannot read '{path}' as an exported program: {causes[0] if causes else error}; "
            "write it with torch.export.save"
        ) from None
    finally:
        log.removeFilter(keep)


def _copy_to_host(archive: zipfile.ZipFile, file: IO[bytes]) -> None:
    """A copy whose tensors load without a GPU. Its graph still says where each of them was."""
    with zipfile.ZipFile(file, "w") as copy:
        for name in archive.namelist():
            if name.endswith("_config.json"):
                copy.writestr(name, _CUDA.sub(b'{"type": "cpu", "index": null}', archive.read(name)))
            elif "/sample_inputs/" in name and (data := archive.read(name)):
                inputs = io.BytesIO()
                torch.save(torch.load(io.BytesIO(data), "cpu", weights_only=True), inputs)
                copy.writestr(name, inputs.getvalue())
            else:
                with archive.open(name) as part, copy.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(part, target)
