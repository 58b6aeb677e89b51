"""Streams and events. Work runs at once, so they order nothing."""

from __future__ import annotations

import functools
import time
from typing import Any

import torch

from devir.frontend.check.machine import Machine
from devir.frontend.check.pretend.patches import Patches
from devir.frontend.check.tracker import torch_device


class Event:
    def __init__(self, machine: Machine, *args: Any, **kwargs: Any) -> None:
        self._machine, self._time = machine, 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        self._machine.log.not_imitated("the time between events is the CPU's")
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Stream | None = None) -> None: ...

    def synchronize(self) -> None: ...


class Stream:
    def __init__(self, machine: Machine, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self._machine, self.priority = machine, priority
        self.device = torch_device(machine.device("cuda" if device is None else device))
        self.device_index = self.device.index
        self.stream_id = self.cuda_stream = id(self)
        self._contexts: list[Any] = []

    def __enter__(self) -> Stream:
        self._contexts.append(torch.cuda.stream(self))  # type: ignore[arg-type]
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._contexts.pop().__exit__(*error)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self._machine)
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: Stream) -> None: ...

    def synchronize(self) -> None: ...


def install(patches: Patches) -> None:
    machine = patches.machine
    default_on = functools.cache(functools.partial(Stream, machine))

    def default_stream(device: Any = None) -> Stream:
        return default_on(machine.device("cuda" if device is None else device).index)

    def current_stream(device: Any = None) -> Stream:
        default = default_stream(device)
        return machine.current.streams.get(default.device_index, default)

    def set_stream(stream: Stream) -> None:
        machine.current.index = stream.device_index
        machine.current.streams[stream.device_index] = stream

    patches.replace(torch.Tensor, record_stream=lambda tensor, stream: None)
    patches.replace(torch.cuda, default_stream=default_stream)
    for module in (torch.cuda, torch.accelerator):
        patches.replace(module, current_stream=current_stream, set_stream=set_stream)
    for module in (torch.cuda, torch):
        for kind in (Stream, Event):
            make = functools.partial(kind, machine)
            patches.replace_class(
                module, kind.__name__, make, functools.partial(type.__instancecheck__, kind)
            )
