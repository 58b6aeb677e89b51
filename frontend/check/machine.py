"""The state of a check: the pretend GPUs, where each tensor is, and what has been found."""

from __future__ import annotations

import threading
from typing import Any

import torch

from devir.frontend.check.findings import advice
from devir.frontend.check.findings.costs import Costs
from devir.frontend.check.findings.log import Log
from devir.frontend.check.report import ERROR
from devir.frontend.check.stack import call_name
from devir.frontend.check.tracker import Record, Tracker, gpu
from devir.frontend.device_rules import Operand
from devir.frontend.torch_internals import DisableTorchFunction, storage_of
from devir.runtime.device import CPU, Device


class _Current(threading.local):
    index = 0

    def __init__(self) -> None:
        self.streams: dict[int, Any] = {}


class Machine:
    def __init__(self, count: int, log: Log) -> None:
        self.count, self.log, self.costs = count, log, Costs(log)
        self.tracker = Tracker()
        self.current = _Current()
        self.is_running = True
        self.is_initialized = False  # CUDA has been used.
        self.is_bad_fork = False  # This process was forked after that.

    def device(self, spec: Any) -> Device:
        """The device for a `device=` argument. Any that is not a GPU counts as the host."""
        if not isinstance(spec, int):
            with DisableTorchFunction():
                spec = torch.device(spec)
            if spec.type != "cuda":
                return CPU
            spec = self.current.index if spec.index is None else spec.index
        device = gpu(spec)
        if spec >= self.count:
            self.log.error(
                f"there is no {device}, since the machine has {self.count} GPU{'s' * (self.count > 1)}; "
                "use another device, or check with a larger count"
            )
        self.use_gpu()
        return device

    def use_gpu(self) -> None:
        self.is_initialized = True
        if self.is_bad_fork:
            self.is_bad_fork = False  # The rest would follow from this.
            self.log.error(
                "CUDA cannot be used in a forked process, such as a DataLoader's worker; "
                "keep its tensors on the CPU and move them afterwards, or use the 'spawn' start method"
            )

    def move(self, call: Any, tensor: torch.Tensor, target: Device, is_blocking: bool = True) -> torch.Tensor:
        """A copy of the tensor on `target`, or the tensor itself if it is there."""
        source = self.tracker.record(tensor)
        if source.device is target and source.alternative is None:
            return tensor
        with DisableTorchFunction():
            copy = tensor.to("cpu", copy=True)
            if copy.grad_fn:  # The gradient moves back, so it must not share its storage either.
                copy.grad_fn.register_hook(_copy_gradients)
            self.costs.transfer(call, tensor, source, target, is_blocking)
        self.tracker.set(copy, Record.here(target, call, is_download=target is CPU))
        return copy

    def require_host(self, call: Any, tensor: torch.Tensor, what: str = "a tensor") -> None:
        record = self.tracker.record(tensor)
        if CPU not in (record.device, record.alternative):
            text = f"{call_name(call)} needs {what} on the CPU, not on {record.device}; call .cpu() first"
            self.log.add(ERROR, lambda: (text, [advice.describe(self.tracker, tensor)]))

    def report_conflict(self, call: Any, stray: Operand, anchor: Operand) -> Record:
        """Reports the error, and gives the record of the result, which must cause no further errors."""
        record = self.tracker.record(stray.tensor)
        holder = advice.find_holder(self.tracker, record)
        # A batch that a worker failed to put on a GPU arrives on the host.
        if not (storage_of(stray.tensor).is_shared() and self.log.collect_from_forks()):
            self.log.add(ERROR, lambda: advice.explain_conflict(self.tracker, call, stray, anchor, holder))
        for tensor in [*(holder.weights if holder else ()), *([stray.tensor] if stray.is_written else ())]:
            self.tracker.allow(tensor, anchor.device)
        is_open = stray.device is not CPU or (anchor.name == "indices" and not holder)
        return Record.here(anchor.device, call, alternative=stray.device if is_open else None)


def _copy_gradients(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    with DisableTorchFunction():
        return tuple(None if gradient is None else gradient.clone() for gradient in gradients)
