"""Calls of a program that writes to its arguments or keeps state."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from devir.runtime import arguments
from devir.runtime.device import CPU
from devir.runtime.dlpack import from_dlpack
from devir.runtime.errors import ArgumentError
from devir.runtime.foreign import is_cupy_type, is_torch_type, torch_address
from devir.runtime.layout import View, extent
from devir.runtime.plan import Argument, Plan
from devir.runtime.storage import Storage, copy_bytes
from devir.runtime.tensor import Tensor, tensor

if TYPE_CHECKING:
    from devir.runtime.executor import Executor, Lane

# Whether two views share an element is NP-complete. Those that take longer than this count as overlapping.
_MOST_WORK = 1 << 16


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
                with _reading(readers.argument):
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


class _Place(NamedTuple):
    """Where a tensor's elements are. The strides count bytes."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int
    is_writable: bool = True

    def bounds(self) -> tuple[int, int]:
        first, last = extent(tuple(self.shape), tuple(self.strides))
        return self.address + first, self.address + last + self.itemsize

    def repeats(self) -> bool:
        """Whether it may hold one element twice."""
        reach = self.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False

    def meets(self, other: _Place) -> bool:
        try:
            return np.shares_memory(self._array(), other._array(), max_work=_MOST_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _array(self) -> Any:
        """For its addresses alone, which may be a GPU's."""
        start, end = self.bounds()
        memory = Storage(start, end - start, CPU).bytes()
        return np.ndarray(tuple(self.shape), f"V{self.itemsize}", memory, self.address - start, self.strides)


def check_writes(declared: Sequence[Argument], values: Sequence[Any]) -> dict[int, _Place]:
    """Refuse arguments that the program cannot write to as eager would. Gives those that are not empty."""
    places = {}
    for position, (argument, value) in enumerate(zip(declared, values, strict=True)):
        if argument.device is None:
            continue
        with _reading(argument):
            place = _place(argument, value)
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


@contextlib.contextmanager
def _reading(argument: Argument) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise arguments.mismatch(argument, str(error)) from None


def _place(argument: Argument, value: Any) -> _Place:
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        is_writable = isinstance(value, np.ndarray) and array.flags.writeable
        return _Place(array.ctypes.data, array.shape, array.strides, array.itemsize, is_writable)
    if is_torch_type(type(value)):
        address, size = torch_address(value), value.element_size()
        return _Place(address, value.shape, [stride * size for stride in value.stride()], size)
    if is_cupy_type(type(value)):
        return _Place(value.data.ptr, value.shape, value.strides, value.dtype.itemsize)
    arguments.Readers(argument)[type(value)]  # It refuses what is no tensor.
    view = _viewed(value)
    size = view.dtype.itemsize
    strides = [stride * size for stride in view.strides]
    return _Place(view.address, view.shape, strides, size, not view.storage.readonly)


def _viewed(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else from_dlpack(value)


def _copy(value: Any) -> Any:
    if is_torch_type(type(value)):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) or is_cupy_type(type(value)):
        return value.copy()
    return tensor(_viewed(value), _viewed(value).device)


def _copy_back(value: Any, dense: Any) -> None:
    if is_torch_type(type(value)):
        with sys.modules["torch"].inference_mode():
            value.copy_(dense)
    elif not isinstance(dense, Tensor):
        value[...] = dense
    elif (view := _viewed(value)).device.is_cpu:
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
