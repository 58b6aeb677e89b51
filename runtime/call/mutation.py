"""Calls of a program that writes to its arguments or keeps state."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from devir.runtime.call import arguments
from devir.runtime.call.overlap import Place, place_of, reading, viewed
from devir.runtime.device import CPU
from devir.runtime.errors import ArgumentError
from devir.runtime.interop.foreign import is_cupy_type, is_torch_type
from devir.runtime.memory.layout import View
from devir.runtime.memory.storage import copy_bytes
from devir.runtime.plan import Argument, Plan
from devir.runtime.tensor import Tensor, tensor

if TYPE_CHECKING:
    from devir.runtime.execute.executor import Executor, Lane


class MutatingLane:
    """Stands in for a lane. It takes turns if there is state, and looks after the arguments it writes to."""

    def __init__(self, executor: Executor, lane: Lane) -> None:
        self._lane, self._arguments = lane, executor.plan.arguments
        self._turn: Any = executor.states.lock if executor.states.bindings else contextlib.nullcontext()
        self._written = [
            (at, arguments.Readers(each)) for at, each in enumerate(self._arguments) if each.written
        ]

    def run(self, values: Sequence[Any]) -> list[Any]:
        with self._turn:
            if not self._written:
                return self._lane.run(values)
            places = check_writes(self._arguments, values)
            given, copies = list(values), []
            for position, readers in self._written:
                with reading(readers.argument):
                    _, address, given[position] = readers[type(values[position])](values[position])
                if position in places and address != places[position].address:
                    copies.append(position)
            try:
                results = self._lane.run(given)
            finally:
                for position, _ in self._written:
                    _note_change(values[position])
            for position in copies:
                _copy_back(values[position], given[position])
            return results


def mutates(plan: Plan) -> bool:
    return any(argument.written for argument in plan.arguments)


def with_copies(plan: Plan, values: Sequence[Any]) -> list[Any]:
    """`values`, with copies in place of those that a call writes to."""
    if mutates(plan):
        check_writes(plan.arguments, values)
    return [
        _copy(value) if each.written else value for each, value in zip(plan.arguments, values, strict=True)
    ]


def check_writes(declared: Sequence[Argument], values: Sequence[Any]) -> dict[int, Place]:
    """Refuse arguments that the program cannot write to as eager would. Gives those that are not empty."""
    places = {}
    for position, (argument, value) in enumerate(zip(declared, values, strict=True)):
        if argument.device is None:
            continue
        with reading(argument):
            place = place_of(argument, value)
        if 0 in place.shape:
            continue
        if argument.written and not place.is_writable:
            raise ArgumentError(f"the program writes to '{argument.name}', which is read-only; pass a copy")
        if argument.written and place.repeats():
            raise ArgumentError(
                f"the program writes to '{argument.name}', whose elements overlap each other; pass a copy"
            )
        places[position] = place
    unended: list[tuple[int, int]] = []
    for (start, end), position in sorted((place.bounds(), at) for at, place in places.items()):
        unended = [each for each in unended if each[0] > start]
        for _, earlier in unended:
            other, written = sorted((declared[earlier], declared[position]), key=lambda each: each.written)
            if written.written and written.device == other.device and places[earlier].meets(places[position]):
                raise ArgumentError(
                    f"'{written.name}' and '{other.name}' overlap in memory, and the program writes to "
                    f"'{written.name}'; pass a copy of one of them"
                )
        unended.append((end, position))
    return places


def _copy(value: Any) -> Any:
    if is_torch_type(type(value)):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) or is_cupy_type(type(value)):
        return value.copy()
    return tensor(viewed(value), viewed(value).device)


def _copy_back(value: Any, dense: Any) -> None:
    if is_torch_type(type(value)):
        with sys.modules["torch"].inference_mode():
            value.copy_(dense)
    elif not isinstance(dense, Tensor):
        value[...] = dense
    elif (view := viewed(value)).device.is_cpu:
        view.numpy()[...] = dense.numpy()
    else:
        # A device can gather but not scatter, so all the memory that the view spans passes through the host.
        start, nbytes = View(view.shape, view.strides, view.dtype.itemsize).span()
        on_host = view.numpy()
        on_host[...] = dense.numpy()
        copy_bytes(view.address + start, view.device, on_host.ctypes.data + start, CPU, nbytes)


def _note_change(value: Any) -> None:
    """So that autograd notices if it had saved the tensor."""
    if is_torch_type(type(value)):
        sys.modules["torch"].autograd.graph.increment_version(value)
