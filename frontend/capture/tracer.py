"""Lets code that was written for GPUs be traced on the CPU, and records each call's line and device.

Every tensor stays on the CPU. The tracer remembers where eager PyTorch would have it, and answers
`x.device` and its kin from that.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from devir.dialect.diagnostics import Position
from devir.frontend.origins import Origin, caller, refusal
from devir.frontend.torch_internals import (
    FakeTensor,
    ambient_device,
    annotate,
    function_modes,
    pytree,
    untraced,
)
from devir.runtime import interrupts
from devir.runtime.device import CPU, Device
from devir.runtime.errors import ArgumentError

Tensor: Any = torch.Tensor

_ON_HOST = Origin(None, CPU)
_QUESTIONS: dict[Any, Callable[[Device], Any]] = {
    Tensor.is_cuda.__get__: lambda device: not device.is_cpu,
    Tensor.is_cpu.__get__: lambda device: device.is_cpu,
    Tensor.get_device: lambda device: -1 if device.is_cpu else device.resolved().index,
    torch.get_device: lambda device: -1 if device.is_cpu else device.resolved().index,
}
_MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as}
# These make a constant of their data, which starts on the host.
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# These read only the shape of their other tensors.
_SHAPED_LIKE = {Tensor.expand_as, Tensor.view_as, Tensor.reshape_as}


def leading_device(devices: Sequence[Device]) -> Device:
    """Where an op on tensors of these devices runs: with its first operand that is on a GPU."""
    return next((device for device in devices if not device.is_cpu), CPU)


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary()
        # By id, each with the object that keeps the id taken.
        self._answers: dict[int, tuple[torch.device, Device]] = {}
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # A fake tensor answers `.device` itself, without asking the modes.
        original: Any = FakeTensor.device

        def device(tensor: FakeTensor) -> torch.device:
            # The mode is off the stack while PyTorch itself is at work, and in other threads.
            is_users = self in function_modes()
            return self._answer(self.device_of(tensor)) if is_users else original.fget(tensor)

        with mock.patch.object(FakeTensor, "device", property(device, original.fset)), self:
            yield

    def place(self, tensor: torch.Tensor, device: Device) -> None:
        self._origins[tensor] = Origin(None, device)

    def device_of(self, tensor: torch.Tensor) -> Device:
        return self._origins.get(tensor, _ON_HOST).device

    def position_of(self, tensor: torch.Tensor) -> Position | None:
        return self._origins.get(tensor, _ON_HOST).position

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host copy of a tensor that really is on a GPU; any other tensor itself."""
        if isinstance(tensor, FakeTensor) or not tensor.is_cuda:
            return tensor
        if id(tensor) not in self._stand_ins:
            with untraced():
                copy = tensor.detach().cpu()
                if isinstance(tensor, torch.nn.Parameter):
                    copy = torch.nn.Parameter(copy, requires_grad=False)
            self._stand_ins[id(tensor)] = tensor, copy
            self.place(copy, Device.of(tensor.device))
        return self._stand_ins[id(tensor)][1]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        interrupts.poll()
        kwargs = dict(kwargs or {})
        tensors = _tensors((args, kwargs))
        if any(self.stand_in(tensor) is not tensor for tensor in tensors):
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.stand_in, (args, kwargs))
            tensors = _tensors((args, kwargs))
        if func == Tensor.device.__get__:
            # `torch.FloatTensor` and its kin pass no mode, so PyTorch's own questions about them come here.
            return func(*args) if args[0].is_meta else self._answer(self.device_of(args[0]))
        if func is torch.device and args and id(args[0]) in self._answers:
            return args[0]
        if func in _QUESTIONS:
            return _QUESTIONS[func](self.device_of(args[0]))
        if func is Tensor.pin_memory:
            return args[0]
        if func is Tensor.contiguous:
            result = self._call(func, args, kwargs, tensors)
            if result is args[0]:  # That leaves no trace, though other strides would make it copy.
                alias = self._call(torch.ops.aten.alias.default, args[:1], {}, tensors)
                self._call(torch.ops.aten.contiguous.default, (alias,), kwargs, [alias])
            return result
        if func is Tensor.__setitem__ and _selects_by_tensor(args[1]):
            # Export can read at such an index, but would turn it into a Python number to write there.
            view = self._call(Tensor.__getitem__, args[:2], {}, tensors[:1])
            return self._call(func, (view, ..., args[2]), {}, tensors)
        if func in _MOVES:
            return self._convert(func, args[0], list(args[1:]), kwargs)
        return self._call(func, args, kwargs, tensors)

    def _call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Any:
        spec = kwargs.get("device")
        if spec is None:
            spec = ambient_device(func)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        operands = tensors[:1] if func in _SHAPED_LIKE or func is Tensor.new_tensor else tensors
        source = leading_device([self.device_of(tensor) for tensor in operands])
        device, is_named = (source, False) if spec is None else self._read(spec)
        if spec is not None:
            kwargs["device"] = "cpu"
        if func in _FROM_DATA:
            data = tensors[1:] if func is Tensor.new_tensor else tensors
            start = leading_device([self.device_of(tensor) for tensor in data])
            return self._move(self._run(Origin(caller(), start), func, *args, **kwargs), device, is_named)
        return self._run(Origin(caller(), device, is_named), func, *args, **kwargs)

    def _run(self, origin: Origin, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        for tensor in _tensors((args, kwargs)):
            self._origins.setdefault(tensor, _ON_HOST)  # An operand that is returned stays where it is.
        with annotate({"devir": origin}):
            result = func(*args, **kwargs)
        for tensor in _tensors(result):
            self._origins.setdefault(tensor, origin)
        return result

    def _convert(self, func: Any, x: torch.Tensor, args: list[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        """`x.to(...)` and its kin, as a change of dtype and then a move."""
        source = self.device_of(x)
        spec: Any
        if func is Tensor.cpu:
            spec, args = "cpu", []
        elif func is Tensor.cuda:
            spec, args = args[0] if args else kwargs.pop("device", None), []
            spec = "cuda" if spec is None else spec
        elif args and not isinstance(args[0], torch.dtype):
            spec = args.pop(0)
        else:
            spec = next((kwargs.pop(key) for key in ("device", "other", "tensor") if key in kwargs), None)
        if isinstance(spec, torch.Tensor):
            device, is_named, args = self.device_of(spec), False, [spec.dtype, *args]
        else:
            device, is_named = (source, False) if spec is None else self._read(spec)
        kwargs.pop("device", None)
        if args or kwargs:
            x = self._run(Origin(caller(), source), Tensor.to, x, "cpu", *args, **kwargs)
        return self._move(x, device, is_named)

    def _move(self, x: torch.Tensor, device: Device, is_named: bool) -> torch.Tensor:
        stays = self.device_of(x).resolved() == device.resolved()
        if stays and not is_named:
            return x
        # As in eager, a tensor that is already there shares its memory with the result.
        marker = torch.ops.aten.alias.default if stays else torch.ops.aten._to_copy.default
        return self._run(Origin(caller(), device, is_named, is_move=True), marker, x)

    def _answer(self, device: Device) -> torch.device:
        answer = torch.device(str(device.resolved()))
        self._answers[id(answer)] = answer, device
        return answer

    def _read(self, spec: Any) -> tuple[Device, bool]:
        """A device argument, and whether the user named it."""
        if id(spec) in self._answers:
            return self._answers[id(spec)][1], False
        try:
            return Device.of(f"cuda:{spec}" if isinstance(spec, int) else spec), True
        except ArgumentError as error:
            raise refusal(str(error)) from None


def _selects_by_tensor(key: Any) -> bool:
    """Whether `x[key]` is a view, and one of its integers is a rank-0 tensor."""
    entries = key if isinstance(key, tuple) else (key,)
    others = [
        each
        for each in entries
        if not isinstance(each, slice | None | EllipsisType) and type(each) is not int
    ]
    return bool(others) and all(
        torch.is_tensor(each) and each.dim() == 0 and each.dtype in (torch.int32, torch.int64)
        for each in others
    )


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in _tensors(item)]
