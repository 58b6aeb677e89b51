"""Lets code that was written for GPUs be traced on the CPU, and records each call's line and device.

Every tensor stays on the CPU. The tracer remembers where eager PyTorch would have it, and answers
`x.device` and its kin from that. It also puts fake tensors in place of the model's own, wherever those are
kept, and follows assignments to `.data`.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from devir.dialect.diagnostics import Position
from devir.frontend.device_rules import (
    FOLLOWS_SELF,
    FROM_DATA,
    MOVES,
    QUESTIONS,
    Move,
    leading_device,
    read_move,
    tensors_in,
)
from devir.frontend.origins import Origin, caller, refusal
from devir.frontend.torch_internals import (
    FakeTensor,
    allowing_cuda_autocast,
    ambient_device,
    answering_fake_devices,
    clamping_symbolically,
    converting_through_data,
    function_modes,
    parse_to,
    pytree,
    recording_origin,
    untraced,
)
from devir.frontend.tracing.autocast import cast_to, cuda_autocast_dtype
from devir.frontend.tracing.rewrites import REWRITES, clamps_dynamic_size
from devir.frontend.tracing.values import READS, Values
from devir.runtime import interrupts
from devir.runtime.device import CPU, Device
from devir.runtime.errors import ArgumentError

Tensor: Any = torch.Tensor

_ON_HOST = Origin(None, CPU)
# They give a tensor other memory or strides, which its views do not see.
_REDIRECTS = {
    Tensor.data.__set__,
    *(Tensor.t_, Tensor.transpose_, Tensor.swapaxes_, Tensor.swapdims_, Tensor.squeeze_, Tensor.unsqueeze_),
    *(Tensor.resize_, Tensor.resize_as_, Tensor.as_strided_),
}


class Tracer(TorchFunctionMode):
    """With `open_devices`, placement may move any tensor that is not on a named device."""

    def __init__(self, open_devices: bool) -> None:
        super().__init__()
        self._open_devices = open_devices
        self._origins = WeakIdKeyDictionary()
        # By id, each with the object that keeps the id taken.
        self._answers: dict[int, tuple[torch.device, Device]] = {}
        self._host_copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._substitutes, self._unmoved = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # Each with the list of those that are one object in eager, as `x` and `x.cpu()` are on the CPU.
        self._twins = WeakIdKeyDictionary()
        self._gradient_accesses = WeakIdKeyDictionary()
        self.values = Values(self.current)
        self.has_read_strides = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        def device(tensor: torch.Tensor) -> torch.device | None:
            return None if self.is_suspended() else self._answer(self.device_of(self.current(tensor)))

        with (
            answering_fake_devices(device),
            converting_through_data(self.is_suspended),
            allowing_cuda_autocast(),
            self,
        ):
            yield

    def is_suspended(self) -> bool:
        """The mode is off the stack while PyTorch itself is at work, and in other threads."""
        return self not in function_modes()

    def place(self, tensor: torch.Tensor, device: Device) -> None:
        self._origins[tensor] = Origin(None, device)

    def device_of(self, tensor: torch.Tensor) -> Device:
        return self._origins.get(tensor, _ON_HOST).device

    def position_of(self, tensor: torch.Tensor) -> Position | None:
        return self._origins.get(tensor, _ON_HOST).position

    def unmoved(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that it is a copy of on another device, or else itself."""
        return self._unmoved.get(tensor, tensor)

    def host_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host copy of a tensor that really is on a GPU; any other tensor itself."""
        if isinstance(tensor, FakeTensor) or not tensor.is_cuda:
            return tensor
        if id(tensor) not in self._host_copies:
            with untraced():
                copy = tensor.detach().cpu()
                if isinstance(tensor, torch.nn.Parameter):
                    copy = torch.nn.Parameter(copy, requires_grad=False)
            vars(copy).update(vars(tensor))
            self._host_copies[id(tensor)] = tensor, copy
            self.place(copy, Device.of(tensor.device))
        return self._host_copies[id(tensor)][1]

    def substitute(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """From now on, a call that is given `tensor` gets `other`."""
        self._substitutes[tensor] = other

    def represent(self, tensor: torch.Tensor, fake: torch.Tensor) -> None:
        """Have `fake` stand for one of the model's own tensors, which no call may then change."""
        self.substitute(tensor, fake)
        self.place(fake, self.device_of(tensor))
        self.values.hold(tensor, fake)

    def current(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = self.host_copy(tensor)
        while (other := self._substitutes.get(tensor)) is not None:
            tensor = other
        return tensor

    def write(self, target: torch.Tensor, value: torch.Tensor) -> None:
        self._run(Origin(self.position_of(value), self.device_of(target)), Tensor.copy_, target, value)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        interrupts.poll()
        kwargs = dict(kwargs or {})
        if rewrite := REWRITES.get(func):
            with self:
                if (result := rewrite(*args, **kwargs)) is not NotImplemented:
                    return result
        if func in READS and (answer := self.values.answer(func, args, kwargs)) is not NotImplemented:
            return answer
        given = tensors_in((args, kwargs))
        tensors = list(map(self.current, given))
        operands = args, dict(kwargs)
        if any(map(operator.is_not, given, tensors)):
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.current, (args, kwargs))
        result = self._dispatch(func, args, kwargs, tensors)
        for twin in self._twins.get(tensors[0], ()) if func in _REDIRECTS else ():
            if twin is not tensors[0]:
                self.substitute(twin, tensors[0])
        result = next((old for old, new in zip(given, tensors, strict=True) if new is result), result)
        self.values.follow(func, operands, given, result)
        return result

    def _dispatch(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Any:
        if func == Tensor.device.__get__:
            # `torch.FloatTensor` and its kin pass no mode, so PyTorch's own questions about them come here.
            return func(*args) if args[0].is_meta else self._answer(self.device_of(args[0]))
        if func is torch.device and args and id(args[0]) in self._answers:
            return args[0]
        if func is parse_to and (move := read_move(Tensor.to, CPU, args, kwargs)):
            # The device stays as it was given, since a new object would count as one that the user named.
            target = self._answer(self.device_of(tensors[0])) if tensors else move.target
            return target, *func(*args, **kwargs)[1:]
        self.has_read_strides |= func is Tensor.stride
        if func in QUESTIONS:
            return QUESTIONS[func](self.device_of(args[0]))
        if func == Tensor.data.__set__:
            self.substitute(args[0], self._call(torch.ops.aten.alias.default, args[1:], {}, tensors[1:]))
            return None
        if func in (Tensor.grad.__get__, Tensor.grad.__set__):
            self._check_gradient(func, *args)
        if func is Tensor.contiguous:
            result = self._call(func, args, kwargs, tensors)
            if result is args[0]:  # That leaves no trace, though other strides would make it copy.
                alias = self._call(torch.ops.aten.alias.default, args[:1], {}, tensors)
                self._call(torch.ops.aten.contiguous.default, (alias,), kwargs, [alias])
            return result
        if func in (Tensor.__getitem__, Tensor.__setitem__) and clamps_dynamic_size(args[0], args[1]):
            with clamping_symbolically():
                return self._call(func, args, kwargs, tensors)
        if func in MOVES and (move := read_move(func, self.device_of(args[0]), args[1:], kwargs)):
            return self._convert(args[0], move)
        if func is Tensor.type and not args[1:] and not kwargs and not self.device_of(args[0]).is_cpu:
            return func(*args).replace("torch.", "torch.cuda.")
        return self._call(func, args, kwargs, tensors)

    def _check_gradient(self, access: Any, x: torch.Tensor, new: Any = True) -> None:
        """A model may look at `.grad` or set it. With both, it would be state."""
        if new is not None and self._gradient_accesses.setdefault(x, access) != access:
            raise refusal("the model changes a tensor's .grad, which a program cannot keep; use a buffer")

    def _call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Any:
        spec = kwargs.get("device")
        if spec is None:
            spec = ambient_device(func)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        kwargs.pop("generator", None)  # Export cannot hold one, and the op is refused in any case.
        operands = tensors[:1] if func in FOLLOWS_SELF else tensors
        source = leading_device([self.device_of(tensor) for tensor in operands])
        device, is_named = (source, False) if spec is None else self._read(spec)
        if spec is not None:
            kwargs["device"] = "cpu"
        if func in FROM_DATA:
            data = tensors[1:] if func is Tensor.new_tensor else tensors
            start = leading_device([self.device_of(tensor) for tensor in data])
            return self._move(self._run(Origin(caller(), start), func, *args, **kwargs), device, is_named)
        origin = Origin(caller(), device, is_named)
        if not source.is_cpu and (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
            return self._autocast(origin, func, args, kwargs)
        return self._run(origin, func, *args, **kwargs)

    def _autocast(self, origin: Origin, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call on a GPU follows CUDA's autocast, though its tensors would set off the CPU's."""
        if torch.is_autocast_enabled("cuda") and (dtype := cuda_autocast_dtype(func, args, kwargs)):
            origin, cast = replace(origin, is_autocast=True), functools.partial(cast_to, dtype)
            args, kwargs = self._run(origin, pytree.tree_map_only, torch.Tensor, cast, (args, kwargs))
        was_enabled = torch.is_autocast_enabled("cpu")
        torch.set_autocast_enabled("cpu", False)
        try:
            return self._run(origin, func, *args, **kwargs)
        finally:
            torch.set_autocast_enabled("cpu", was_enabled)

    def _run(self, origin: Origin, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in((args, kwargs)):
            self._origins.setdefault(tensor, _ON_HOST)  # An operand that is returned stays where it is.
        with recording_origin(origin):
            result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            self._origins.setdefault(tensor, origin)
        return result

    def _convert(self, x: torch.Tensor, move: Move) -> torch.Tensor:
        """`x.to(...)` and its kin, as a change of dtype and then a move."""
        source = self.device_of(x)
        if isinstance(move.target, torch.Tensor):
            device, is_named = self.device_of(move.target), False
        else:
            device, is_named = (source, False) if move.target is None else self._read(move.target)
        if move.args or move.kwargs:
            x = self._run(Origin(caller(), source), Tensor.to, x, "cpu", *move.args, **move.kwargs)
        return self._move(x, device, is_named)

    def _move(self, x: torch.Tensor, device: Device, is_named: bool) -> torch.Tensor:
        stays = self.device_of(x).resolved() == device.resolved()
        is_settled = not self._open_devices and self.device_of(x) == device
        if is_settled or (stays and not is_named):
            return x
        # As in eager, a tensor that is already there shares its memory with the result.
        marker = torch.ops.aten.alias.default if stays else torch.ops.aten._to_copy.default
        moved = self._run(Origin(caller(), device, is_named, is_move=True), marker, x)
        self._unmoved[moved] = self.unmoved(x)
        if stays:
            self._twins[moved] = self._twins.setdefault(x, [x])
            self._twins[moved].append(moved)
        return moved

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
