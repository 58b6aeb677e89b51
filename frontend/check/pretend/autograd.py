"""Devices in the backward pass.

PyTorch's own derivatives are trusted: a gradient is where its tensor is. It gets its record when Python code
first sees it, and a gradient that Python code supplies is checked (torch/csrc/autograd/engine.cpp).
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from devir.frontend.check.findings import advice
from devir.frontend.check.machine import Machine
from devir.frontend.check.pretend.patches import Patches
from devir.frontend.check.report import ERROR
from devir.frontend.check.tracker import Record, gpu
from devir.frontend.torch_internals import DisableTorchFunction, function_modes
from devir.runtime.device import CPU


def get_grad(machine: Machine, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
    gradient = func(*args)
    if gradient is not None and not machine.tracker.find(gradient):
        machine.tracker.set(gradient, machine.tracker.record(args[0]))
    return gradient


def set_grad(machine: Machine, func: Any, args: Sequence[Any], kwargs: Any) -> None:
    tensor, gradient = args
    if isinstance(gradient, torch.Tensor):
        _expect(machine, "the value assigned to .grad", gradient, machine.tracker.record(tensor))
    func(*args)


def register_hook(machine: Machine, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
    tensor, hook = args[0], args[1] if args[1:] else kwargs["hook"]
    # A parameter may move after this. Holding on to any other tensor would keep its graph alive.
    leaf, fixed = tensor if tensor.is_leaf else None, machine.tracker.record(tensor)

    def placed_hook(gradient: Any) -> Any:
        if not machine.is_running:
            return hook(gradient)
        record = fixed if leaf is None else machine.tracker.record(leaf)
        result = hook(_placed(machine, gradient, record))
        if isinstance(result, torch.Tensor):
            _expect(machine, "the gradient that a hook returns", result, record)
        return result

    return func(tensor, placed_hook)


def install(patches: Patches, mode: TorchFunctionMode) -> None:
    machine = patches.machine
    variable: Any = torch.autograd.Variable
    patches.set(variable, "_execution_engine", _Engine(variable._execution_engine, machine, mode))
    function: Any = torch.autograd.Function
    base = function.__base__

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        result = super(base, cls).apply(*args, **kwargs)
        if not machine.is_running:
            return result
        inputs, outputs = _records(machine, args), result if isinstance(result, tuple) else (result,)
        for output in outputs:
            if isinstance(output, torch.Tensor) and isinstance(output.grad_fn, cls._backward_cls):
                output.grad_fn._devir_records = inputs, _records(machine, outputs)
        return result

    def backward(original: Any, node: Any, *gradients: Any) -> Any:
        # If the forward pass went unseen, the gradients pass for being on either device.
        either = Record.here(gpu(machine.current.index), alternative=CPU)
        inputs, outputs = getattr(node, "_devir_records", ([], [either] * len(gradients)))
        result = original(node, *(_placed(machine, *each) for each in zip(gradients, outputs, strict=True)))
        results = result if isinstance(result, tuple) else (result,)
        for gradient, record, is_needed in zip(results, inputs, node.needs_input_grad, strict=False):
            if is_needed:
                _validate(machine, f"a gradient that {type(node).__name__} returns", gradient, record)
        return result

    # A checkpoint compares the tensors that it saves, some with the mode on the stack and some without.
    comparisons = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    describe = comparisons["default"]
    patches.enter_context(mock.patch.dict(comparisons, default=lambda x: {**describe(x), "device": None}))
    patches.replace(torch.autograd.graph.save_on_cpu, __init__=_save_in_place)
    # `Function.apply` may have been bound already. Where it is written in Python, it calls on to the base.
    patches.set(base if inspect.ismethod(function.apply) else function, "apply", classmethod(apply))
    patches.wrap(torch.autograd.function.BackwardCFunction, "apply", backward)


def _save_in_place(hooks: Any, *args: Any, **kwargs: Any) -> None:
    """`save_on_cpu` packs in the middle of a call, where tensors show their real device."""
    torch.autograd.graph.saved_tensors_hooks.__init__(hooks, torch.Tensor.detach, lambda tensor: tensor)


class _Engine:
    """`backward()` takes the mode off the stack, but hooks and recomputed layers need it."""

    def __init__(self, engine: Any, machine: Machine, mode: TorchFunctionMode) -> None:
        self._engine, self._machine, self._mode = engine, machine, mode

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, tensors: Any, grad_tensors: Any, *args: Any, **kwargs: Any) -> Any:
        machine = self._machine
        for gradient, record in zip(grad_tensors, _records(machine, tensors), strict=False):
            if gradient is not None and machine.tracker.find(gradient):
                _validate(machine, "the gradient given to backward", gradient, record)
        with contextlib.nullcontext() if self._mode in function_modes() else self._mode:
            result = self._engine.run_backward(tensors, grad_tensors, *args, **kwargs)
        if not result:
            return result
        inputs = _records(machine, args[2] if args[2:] else kwargs["inputs"])
        return tuple(_placed(machine, *each) for each in zip(result, inputs, strict=True))


def _records(machine: Machine, values: Sequence[Any]) -> list[Record | None]:
    return [machine.tracker.record(each) if isinstance(each, torch.Tensor) else None for each in values]


def _placed(machine: Machine, gradient: Any, record: Record | None) -> Any:
    """The gradient, on the device of the tensor that has this record."""
    if gradient is None or record is None:
        return gradient
    if known := machine.tracker.find(gradient):
        if known.device in (record.device, record.alternative):
            return gradient
        with DisableTorchFunction():
            gradient = gradient.clone()
    machine.tracker.set(gradient, record)
    return gradient


def _validate(machine: Machine, what: str, gradient: Any, record: Record | None) -> None:
    if record and isinstance(gradient, torch.Tensor) and gradient.dim():  # The engine moves one of rank 0.
        _expect(machine, what, gradient, record)


def _expect(machine: Machine, what: str, gradient: torch.Tensor, expected: Record) -> None:
    found = machine.tracker.record(gradient)
    if not ({found.device, found.alternative} & {expected.device, expected.alternative}) - {None}:
        text = f"{what} is on {found.device}, but its tensor is on {expected.device}; make or move it there"
        machine.log.add(ERROR, lambda: (text, [advice.describe(machine.tracker, gradient)]))
