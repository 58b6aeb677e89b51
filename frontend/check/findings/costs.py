"""The warnings: waits for a GPU, round trips, and uploads of the same data."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import torch

from devir.frontend.check import stack
from devir.frontend.check.findings.log import Log
from devir.frontend.check.report import ROUND_TRIP, UPLOAD, WAIT, Finding
from devir.frontend.check.tracker import Record
from devir.frontend.torch_internals import untraced
from devir.runtime.device import CPU, Device

_WAITS = {
    "Tensor.__bool__": "using a tensor as a condition",
    "Tensor.__repr__": "printing a tensor",
    "Tensor.__format__": "formatting a tensor",
}


@dataclass
class _Uploads:
    """Those of one shape, by one call in the source. They are a waste only if all of them are alike."""

    data: tuple[int, Record | None] | None  # what identifies it; None once two have differed
    count: int = 1
    finding: Finding | None = None


class Costs:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._uploads: dict[Any, _Uploads] = {}
        # NumPy hides what is computed from what, so an array of the same size is taken to be its result.
        self._last_array: tuple[Record, int] | None = None

    def wait(self, call: Any, size: int) -> None:
        def explain() -> tuple[str, tuple[()]]:
            name = stack.call_name(call)
            return f"{_WAITS.get(name, name)} waits for the GPU", ()

        self._log.add(WAIT, explain, size)

    def transfer(
        self, call: Any, tensor: torch.Tensor, source: Record, target: Device, is_blocking: bool = True
    ) -> None:
        if source.alternative or source.device is target:
            return
        if target is CPU and is_blocking:
            self.wait(call, size_of(tensor))
        # What PyTorch uploads is weights and optimizer state, many of which are alike.
        elif source.device is CPU and not stack.is_called_by_pytorch():
            if source.is_download:
                text = f"data makes a round trip: it left the GPU at {source.line}, and returns here"
                self._log.add(ROUND_TRIP, lambda: (text, ()), size_of(tensor))
            else:
                self._upload(call, tensor, source)

    def to_numpy(self, tensor: torch.Tensor, record: Record) -> None:
        if record.is_download:
            self._last_array = record, tensor.numel()

    def from_numpy(self, tensor: torch.Tensor, call: Any) -> Record:
        last, self._last_array = self._last_array, None
        return last[0] if last and last[1] == tensor.numel() else Record.here(CPU, call)

    def _upload(self, call: Any, tensor: torch.Tensor, source: Record) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
            return
        frame = stack.calling_frame()
        key = frame.f_code, frame.f_lasti, tensor.shape, tensor.dtype
        uploads = self._uploads.get(key)
        if uploads and uploads.data is None:
            return
        # A library that loads a model uploads many weights that are alike, so there it must be one tensor.
        is_library = stack.owner_of(frame.f_code.co_filename) is stack.Owner.LIBRARY
        data = _checksum(tensor), source if is_library else None
        if uploads is None:
            self._uploads[key] = _Uploads(data)
        elif uploads.data == data:
            text = f"{stack.call_name(call)} uploads the same data each time; keep it on the GPU"
            uploads.count += 1
            for _ in range(1 if uploads.finding else 2):  # The first upload counts too.
                uploads.finding = self._log.add(UPLOAD, lambda: (text, ()), size_of(tensor))
        else:
            uploads.data = None
            if uploads.finding:
                uploads.finding.count -= uploads.count
                uploads.finding.bytes -= uploads.count * size_of(tensor)


def size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _checksum(tensor: torch.Tensor) -> int:
    with untraced():
        storage = tensor.detach().clone(memory_format=torch.contiguous_format).untyped_storage()
        return zlib.crc32(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data)
