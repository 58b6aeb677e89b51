"""Sees each PyTorch call of the checked code, runs it on the CPU, and records where its results would be."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from devir.frontend import device_rules as rules
from devir.frontend.check.findings.costs import size_of
from devir.frontend.check.machine import Machine
from devir.frontend.check.pretend import autocast, autograd, kernels
from devir.frontend.check.stack import call_name
from devir.frontend.check.tracker import Record, torch_device
from devir.frontend.check.watcher import Watcher, leading
from devir.frontend.device_rules import Operand, Tensor, tensors_in
from devir.frontend.torch_internals import DisableTorchFunction, ambient_device, is_factory, parse_to
from devir.runtime.device import CPU, Device

Args = Sequence[Any]
Kwargs = dict[str, Any]
Handler = Callable[[Any, Args, Kwargs], Any]

# These have nothing to do with devices, or are checked where they reach the autograd engine.
_UNCHECKED = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad")),
    *(getattr(Tensor, name).__get__ for name in ("is_sparse", "layout", "is_leaf", "grad_fn", "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_complex),
    *(Tensor.data.__set__, Tensor.backward, torch.autograd.backward, torch.autograd.grad),
}
_SPARSE_FACTORIES = re.compile(r"sparse_\w+_tensor")
_RULED_BY_NAME = {*rules.HOST_ARGUMENTS, *rules.HOST_RESULTS, *rules.MOVES_OPERANDS, *rules.ONE_DEVICE}


class DeviceMode(TorchFunctionMode):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine, self._tracker = machine, machine.tracker
        # Watching a call is slow, so one that waited for nothing is not watched again with like operands.
        self._never_waits: set[Any] = set()
        self._handlers: dict[Any, Handler] = {
            **dict.fromkeys(rules.QUESTIONS, self._answer),
            **dict.fromkeys(rules.MOVES, self._move),
            **dict.fromkeys(rules.FROM_DATA, self._from_data),
            **dict.fromkeys((torch.device, parse_to), self._name_device),
            **dict.fromkeys((getattr(Tensor, name) for name in rules.HOST_ONLY), self._host_only),
            **dict.fromkeys((Tensor.item, Tensor.tolist), self._read),
            **dict.fromkeys((Tensor.__repr__, Tensor.__format__), self._print),
            Tensor.device.__get__: self._device,
            Tensor.is_pinned: lambda _, args, kwargs: self._tracker.record(args[0]).is_pinned,
            Tensor.__deepcopy__: self._deepcopy,
            Tensor.grad.__get__: functools.partial(autograd.get_grad, machine),
            Tensor.grad.__set__: functools.partial(autograd.set_grad, machine),
            Tensor.register_hook: functools.partial(autograd.register_hook, machine),
        }

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if func in _UNCHECKED or not self.machine.is_running:  # A thread may outlive the check.
            return func(*args, **(kwargs or {}))
        if func is Tensor.__getitem__ and type(args[1]) is int and args[0].layout is torch.strided:
            return func(*args)  # A view, which a data set takes for every sample.
        return self._handlers.get(func, self.call)(func, args, kwargs or {})

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        operands = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        if is_factory(func) or kwargs.get("device") is not None or kwargs.get("pin_memory"):
            return self._create(func, args, kwargs, operands)
        if not operands:
            return self._create(func, args, kwargs, []) if "generator" in kwargs else func(*args, **kwargs)
        records = self._tracker.records(operands)
        first = records[0]
        is_uniform = not [each for each in records if each.device is not first.device or each.alternative]
        source = first if is_uniform else leading(records)
        if kwargs:
            self._check_generator(func, kwargs, source)
        if is_uniform and first.device is CPU:
            result = func(*args, **kwargs)
        else:
            try:
                result = self._on_gpu(func, args, kwargs, operands, is_uniform)
            except NotImplementedError:
                self.machine.log.not_imitated(f"the CPU has no kernel for this {call_name(func)}; a GPU may")
                raise
        if not args or result is not args[0]:
            self._tracker.inherit(tensors_in(result), source, func)
        return result

    def _on_gpu(
        self, func: Any, args: Args, kwargs: Kwargs, operands: list[torch.Tensor], is_uniform: bool
    ) -> Any:
        self.machine.use_gpu()
        name = getattr(func, "__name__", "")
        if name in _RULED_BY_NAME:
            return self._by_name(func, name, args, kwargs, operands)
        run = kernels.on_cpu(autocast.adapted(self.machine, func, name, operands), name, operands, kwargs)
        with DisableTorchFunction():
            kinds = (name, len(args), *kwargs, *[(each.dtype, each.dim() == 0) for each in operands[:4]])
        if is_uniform and kinds in self._never_waits:
            return run(*args, **kwargs)
        with Watcher(self.machine, func) as watcher:
            result = run(*args, **kwargs)
        # Given its number of classes, `one_hot` checks its input only on the CPU.
        if watcher.waited_for and not (name == "one_hot" and len(args) + len(kwargs) > 1):
            self.machine.costs.wait(func, watcher.waited_for)
        elif is_uniform:
            self._never_waits.add(kinds)
        return result

    def _by_name(self, func: Any, name: str, args: Args, kwargs: Kwargs, operands: list[torch.Tensor]) -> Any:
        source = self._tracker.record(operands[0])
        if name in rules.HOST_ARGUMENTS:
            position, keyword = rules.HOST_ARGUMENTS[name]
            for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(keyword)):
                self.machine.require_host(func, tensor, f"its `{keyword}` tensor")
        if name in rules.ONE_DEVICE:
            placed = [Operand("", tensor, self._tracker.device(tensor)) for tensor in operands]
            Watcher(self.machine, func).check(name, placed)
        result = func(*args, **kwargs)
        results = tensors_in(result)
        if name in rules.HOST_RESULTS:
            self._tracker.set(results[rules.HOST_RESULTS[name]], Record.here(CPU, func))
        self._tracker.inherit(results, source, func)
        return result

    def _create(self, func: Any, args: Args, kwargs: Kwargs, operands: list[torch.Tensor]) -> Any:
        """A call that names its result's device, or that makes a tensor from nothing."""
        target, kwargs, is_pinned = self._target(func, kwargs)
        reads_operands = is_factory(func) and not _SPARSE_FACTORIES.fullmatch(func.__name__)
        if target is None:
            placed = tensors_in(kwargs.get("out")) if reads_operands else operands
            target = rules.leading_device(map(self._tracker.device, placed))
        if reads_operands:
            self._wait_for(func, tensors_in(args))  # sizes or bounds
        record = Record.here(target, func, is_pinned=is_pinned)
        self._check_generator(func, kwargs, record)
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or result is kwargs.get("out"):
            self._tracker.inherit(tensors_in(result), record, func)
        elif self._tracker.find(result):
            return self.machine.move(func, result, target)
        else:
            self._tracker.set(result, record)
        return result

    def _from_data(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        target, kwargs, is_pinned = self._target(func, kwargs)
        given = args[1:] if func is Tensor.new_tensor else args
        data: Any = given[0] if given else kwargs.get("data", kwargs.get("obj"))
        source = self._tracker.record(data) if isinstance(data, torch.Tensor) else None
        if target is None and (source or func is Tensor.new_tensor):
            target = self._tracker.device(args[0] if func is Tensor.new_tensor else data)
        result = func(*args, **kwargs)
        if source is None:
            is_array = hasattr(data, "__array_interface__")
            source = self.machine.costs.from_numpy(result, func) if is_array else Record.here(CPU, func)
            if isinstance(data, list | tuple):
                self._wait_for(func, tensors_in(data))
        self._tracker.inherit([result], source, func)
        if is_pinned:
            self._tracker.set(result, replace(source, is_pinned=True))
        moved = self.machine.move(func, result, target or CPU)
        return moved.detach().requires_grad_() if kwargs.get("requires_grad") and not moved.is_leaf else moved

    def _target(self, func: Any, kwargs: Kwargs) -> tuple[Device | None, Kwargs, bool]:
        """The device that a call asks for, its keywords for the CPU, and whether it pins its result."""
        spec = kwargs.get("device")
        spec = ambient_device(func) if spec is None else spec
        target = None if spec is None else self.machine.device(spec)
        if target not in (None, CPU):
            kwargs = {**kwargs, "device": "cpu"}
        if not kwargs.get("pin_memory"):
            return target, kwargs, False
        if target not in (None, CPU):
            self.machine.log.error(
                f"{call_name(func)} can pin only a tensor on the CPU; drop pin_memory=True"
            )
        return target, {**kwargs, "pin_memory": False}, True

    def _move(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        tensor, source = args[0], self._tracker.record(args[0])
        move = rules.read_move(func, source.device, args[1:], kwargs)
        if move is None:
            name = func(*args, **kwargs)
            return name if source.device is CPU else name.replace("torch.", "torch.cuda.")
        like = self._tracker.record(move.target) if isinstance(move.target, torch.Tensor) else None
        target = (
            like.device
            if like
            else source.device
            if move.target is None
            else self.machine.device(move.target)
        )
        if target is CPU and (source.device is CPU or _is_meta(move.target)):
            result = func(*args, **kwargs)
            self._tracker.inherit([result], source if source.device is CPU else Record.here(CPU, func), func)
            return result
        result = Tensor.to(tensor, None, *move.args, **move.kwargs)
        self._tracker.inherit([result], source, func)
        if move.target is not None:
            moved = self.machine.move(func, result, target, not kwargs.get("non_blocking"))
            if like and like.alternative and moved is not result:
                self._tracker.allow(moved, like.alternative)
            return moved
        return result

    def _host_only(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        tensor = args[0]
        if kwargs.get("force"):
            tensor = self.machine.move(func, tensor, CPU)
        self.machine.require_host(func, tensor)
        record = self._tracker.record(tensor)
        if func is not Tensor.pin_memory:
            self.machine.costs.to_numpy(tensor, record)
            return func(tensor, *args[1:], **kwargs)
        if not record.is_pinned:
            tensor = tensor.clone()
            self._tracker.set(tensor, replace(record, is_pinned=True))
        return tensor

    def _read(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        self._wait_for(func, args[:1])
        return func(*args, **kwargs)

    def _print(self, func: Any, args: Args, kwargs: Kwargs) -> str:
        result, device = self._read(func, args, kwargs), self._tracker.device(args[0])
        if device is CPU or not result.endswith(")"):
            return result
        return re.sub(r"(,\s+(dtype|grad_fn|requires_grad)=|\)$)", rf", device='{device}'\1", result, count=1)

    def _wait_for(self, func: Any, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if self._tracker.device(tensor) is not CPU:
                self.machine.costs.wait(func, size_of(tensor))

    def _check_generator(self, func: Any, kwargs: Kwargs, result: Record) -> None:
        generator = kwargs.get("generator")
        if generator is None or result.alternative or generator.device.type == result.device.type:
            return
        self.machine.log.error(
            f"{call_name(func)} draws numbers on {result.device} from a generator on {generator.device}; "
            f"use torch.Generator(device='{result.device.type}'), or draw there and move the result"
        )

    def _device(self, func: Any, args: Args, kwargs: Kwargs) -> torch.device:
        device = self._tracker.device(args[0])
        return func(*args) if device is CPU else torch_device(device)

    def _answer(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        device = self._tracker.device(args[0])
        return func(*args) if device is CPU else rules.QUESTIONS[func](device)

    def _name_device(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """A bare number is a GPU's, and so may a tensor's device be."""
        if args and type(args[0]) is int:
            args = (f"cuda:{args[0]}", *args[1:])
        elif args and isinstance(args[0], torch.Tensor) and func is parse_to:
            args = (self._device(Tensor.device.__get__, args[:1], {}), args[0].dtype, *args[1:])
        if type(kwargs.get("device")) is int:
            kwargs = {**kwargs, "device": f"cuda:{kwargs['device']}"}
        return func(*args, **kwargs)

    def _deepcopy(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        self._tracker.inherit([result], replace(self._tracker.record(args[0])), "copy.deepcopy")
        return result


def _is_meta(target: Any) -> bool:
    return str(target.device if isinstance(target, torch.Tensor) else target) == "meta"
