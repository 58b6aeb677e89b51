"""Follows one PyTorch call down to its ATen ops, and applies the device rules to each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from devir.frontend.check.machine import Machine
from devir.frontend.check.stack import call_name
from devir.frontend.check.tracker import Record
from devir.frontend.device_rules import Operand, family, find_conflict, tensors_in, waits_for_gpu
from devir.frontend.torch_internals import (
    DisableTorchFunction,
    EagerDispatchMode,
    composite_kernel,
    name_of,
    schema_of,
)
from devir.runtime.device import CPU


class Watcher(EagerDispatchMode):
    """The tensors that PyTorch makes for itself during the call have no record, and fit any device."""

    def __init__(self, machine: Machine, call: Any) -> None:
        super().__init__()
        self._machine, self._tracker, self._call = machine, machine.tracker, call
        self.waited_for = 0  # bytes

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not name_of(op):  # a higher-order op
            return op(*args, **kwargs)
        # Inference mode passes these on whole. A tensor subclass must get them so.
        if not types and (kernel := composite_kernel(op)):
            with self:
                return kernel(*args, **kwargs)
        result = op(*args, **kwargs)
        with DisableTorchFunction():
            if name_of(op).startswith("_foreach_"):
                for index in range(next(len(each) for each in args if isinstance(each, list | tuple))):
                    items = [_item(each, index) for each in args]
                    self._follow(op, items, kwargs, _item(result, index))
            else:
                self._follow(op, args, kwargs, result)
        return result

    def check(self, name: str, operands: list[Operand]) -> Record:
        """Reports what the rule of this name refuses, and gives the record of the result."""
        records = [self._tracker.record(each.tensor) for each in operands]
        conflict = find_conflict(name, operands)
        for device in {record.alternative for record in records if record.alternative}:
            if conflict:
                mended = [
                    each._replace(device=device) if record.alternative is device else each
                    for each, record in zip(operands, records, strict=True)
                ]
                conflict = find_conflict(name, mended)
        if conflict:
            return self._machine.report_conflict(self._call, *conflict)
        return leading(records)

    def _follow(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        name, operands, results = family(name_of(op)), self._operands(op, args, kwargs), tensors_in(result)
        # Newer releases assign a number with these, but only if the index is on the tensor's device.
        if not operands or (name in ("index_fill", "masked_fill") and self._call is torch.Tensor.__setitem__):
            return
        if name == "copy":
            self._copy(operands, is_blocking=not (args[2:] and args[2]))
        elif op.namespace == "aten":
            self._tracker.inherit(results, self.check(name, operands), self._call)
        elif len({each.device for each in operands}) > 1:
            self._machine.log.not_imitated(
                f"{call_name(op)} is given several devices, and its rule is unknown"
            )
        if waits_for_gpu(op, name, operands, kwargs):
            # The host reads one element, or the 64-bit size of a result.
            self.waited_for += 8 if results else operands[0].tensor.itemsize

    def _copy(self, operands: list[Operand], is_blocking: bool) -> None:
        if len(operands) == 2:
            target, source = operands
            record = self._tracker.record(source.tensor)
            self._machine.costs.transfer(self._call, source.tensor, record, target.device, is_blocking)

    def _operands(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Operand]:
        operands = []
        for position, argument in enumerate(schema_of(op).arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            for tensor in tensors_in(value):
                if record := self._tracker.find(tensor):
                    is_written = argument.alias_info is not None and argument.alias_info.is_write
                    operands.append(Operand(argument.name, tensor, record.device, is_written))
        return operands


def leading(records: Sequence[Record]) -> Record:
    """The operand whose device a result has: one on a GPU, or else one whose device is in doubt."""
    on_gpu = (each for each in records if each.device is not CPU and each.alternative is None)
    return next(on_gpu, None) or next((each for each in records if each.alternative), records[0])


def _item(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, list | tuple) else value
