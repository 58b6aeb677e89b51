"""Remembers where each tensor would be. That belongs to its storage, so that views and `.data` share it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from devir.frontend.check import stack
from devir.frontend.check.stack import Line
from devir.frontend.torch_internals import DisableTorchFunction, storage_of
from devir.runtime.device import CPU, Device, DeviceType


@functools.cache
def gpu(index: int) -> Device:
    """Always the same object for an index, so that devices can be compared with `is`."""
    return Device(DeviceType.CUDA, index)


@functools.cache
def torch_device(device: Device) -> torch.device:
    return torch.device(str(device))


@dataclass(slots=True, eq=False)
class Record:
    """What is known of a storage. What is computed on the host shares the record of its first operand."""

    device: Device
    line: Line | None = None
    call: Any = None  # that made the tensor; None if `line` is only where it was first used
    # After an error, a tensor's device may depend on the fix. It then passes for being on either.
    alternative: Device | None = None
    is_pinned: bool = False
    is_download: bool = False

    @staticmethod
    def here(device: Device, call: Any = None, **fields: Any) -> Record:
        return Record(device, Line.of(stack.calling_frame()), call, **fields)

    def derived(self, call: Any) -> Record:
        """The record of what `call` computes from this tensor."""
        if self.device is not CPU:
            return Record(self.device, Line.of(stack.calling_frame()), call, self.alternative)
        return replace(self, is_pinned=False) if self.is_pinned else self


class Tracker:
    def __init__(self) -> None:
        self.storages: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()

    def find(self, tensor: torch.Tensor) -> Record | None:
        with DisableTorchFunction():
            return self.storages.get(storage_of(tensor))

    def record(self, tensor: torch.Tensor) -> Record:
        """A tensor that has not been seen yet is on the host."""
        return self.find(tensor) or self.set(tensor, Record.here(CPU))

    def records(self, tensors: Sequence[torch.Tensor]) -> list[Record]:
        with DisableTorchFunction():
            return [self.storages.get(storage_of(tensor)) or self.record(tensor) for tensor in tensors]

    def device(self, tensor: torch.Tensor) -> Device:
        return record.device if (record := self.find(tensor)) else CPU

    def set(self, tensor: torch.Tensor, record: Record) -> Record:
        with DisableTorchFunction():
            self.storages[storage_of(tensor)] = record
        return record

    def inherit(self, results: Iterable[torch.Tensor], source: Record, call: Any) -> None:
        """Puts those results that have new storage where `source` is."""
        with DisableTorchFunction():
            for storage in map(storage_of, results):
                if storage not in self.storages:
                    self.storages[storage] = source.derived(call)

    def allow(self, tensor: torch.Tensor, device: Device) -> None:
        """Lets a tensor that an error was reported about also pass for being on `device`."""
        if (record := self.record(tensor)).device is not device:
            self.set(tensor, replace(record, alternative=device))

    def bytes_on(self, device: Device) -> int:
        storages = self.storages.copy()
        return sum(storage.nbytes() for storage, record in storages.items() if record.device is device)
