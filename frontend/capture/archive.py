"""Reads the `.pt2` files that `torch.export.save` writes."""

from __future__ import annotations

import logging
import zipfile

import torch
from torch.export import ExportedProgram

from devir.runtime.errors import ArgumentError


def read_archive(path: str) -> ExportedProgram:
    # PyTorch logs a traceback for a bad file, and then raises an error that only points to the log.
    log, causes = logging.getLogger("torch.export"), []

    def keep(record: logging.LogRecord) -> bool:
        causes.append(record.exc_info[1] if record.exc_info else record.getMessage())
        return False

    log.addFilter(keep)
    try:
        with open(path, "rb") as stream:
            # PyTorch's own reader does not notice damaged weights.
            if damaged := zipfile.ZipFile(stream).testzip():
                raise zipfile.BadZipFile(f"its part {damaged} is damaged")
            stream.seek(0)
            return torch.export.load(stream)
    except Exception as error:
        raise ArgumentError(
            f"cannot read '{path}' as an exported program: {causes[0] if causes else error}; "
            "write it with torch.export.save"
        ) from None
    finally:
        log.removeFilter(keep)
