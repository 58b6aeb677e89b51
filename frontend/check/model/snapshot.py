"""Lets a model be moved, run and trained, and then puts it back."""

from __future__ import annotations

import collections
import contextlib
import functools
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from devir.frontend.torch_internals import DisableTorchFunction

_CONTAINERS = (list, dict, set, collections.deque)
_OPAQUE = (type, types.ModuleType)


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[list[tuple[torch.Tensor, torch.device]]]:
    """Restores the tensors, attributes and containers that `roots` lead to, and the random state.

    The objects stay the same ones, since hooks, optimizers and tied weights refer to them. Each tensor works
    on a copy of its data meanwhile, which is on the CPU. This yields those that came from a real GPU.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        reachable = _reachable([*roots, torch.default_generator])
        with DisableTorchFunction():
            from_gpus = [(each, each.device) for each in reachable if torch.is_tensor(each) and each.is_cuda]
        for value in reachable:
            if isinstance(value, torch.Tensor):
                _save_tensor(value, undo)
            elif isinstance(value, torch.nn.Module):
                _save_module(value, undo)
            elif isinstance(value, torch.Generator):
                undo.callback(value.set_state, value.get_state())
            elif isinstance(value, _CONTAINERS):
                undo.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
        yield from_gpus


def _reachable(pending: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) not in found and not isinstance(value, _OPAQUE):
            found[id(value)] = value
            pending.extend(_parts(value))
    return list(found.values())


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (*_CONTAINERS, tuple)):
        return value
    if isinstance(value, torch.nn.Module):
        return [vars(value), *value.children(), *value.parameters(False), *value.buffers(False)]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        return [each for each in _variables(value) if _holds_state(each)]
    # Other objects, such as loggers and tokenizers, lead all over the process.
    return [vars(value)] if holds_tensors(value) else []


def _variables(function: types.FunctionType) -> Iterator[Any]:
    """What a function takes from its closure and its module."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents
    yield from map(function.__globals__.get, function.__code__.co_names)


def _holds_state(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.nn.Module | torch.optim.Optimizer | torch.Generator)


def holds_tensors(value: Any) -> bool:
    """Whether this is an object with tensors among its attributes, or a few steps beyond them."""
    attributes = getattr(value, "__dict__", None)
    return isinstance(attributes, dict) and _leads_to_state(attributes, depth=4)


def _leads_to_state(value: Any, depth: int) -> bool:
    if _holds_state(value) or not depth or isinstance(value, _OPAQUE):
        return _holds_state(value)
    value = value if isinstance(value, (*_CONTAINERS, tuple)) else getattr(value, "__dict__", ())
    items = value.values() if isinstance(value, dict) else value
    return any(_leads_to_state(each, depth - 1) for each in items)


def _save_module(module: torch.nn.Module, undo: contextlib.ExitStack) -> None:
    """What is not in its `__dict__`: a lazy module changes its class, and TorchScript keeps state in C++."""
    undo.callback(object.__setattr__, module, "__class__", type(module))
    for name, value in [("training", module.training), *module.named_buffers(recurse=False)]:
        undo.callback(setattr, module, name, value)


def _save_tensor(tensor: torch.Tensor, undo: contextlib.ExitStack) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        undo.callback(setattr, tensor, "__class__", type(tensor))
        undo.callback(setattr, tensor, "data", tensor.data)
        return
    if not tensor.is_leaf or tensor.is_meta:
        return
    with DisableTorchFunction():
        is_on_real_gpu = tensor.is_cuda
    gradient = tensor.grad
    undo.callback(_restore_tensor, tensor, tensor.data, gradient, tensor.requires_grad)
    with torch.inference_mode(tensor.is_inference()):
        tensor.grad = None
        tensor.data = tensor.data.cpu() if is_on_real_gpu else tensor.data.clone()
        tensor.grad = None if gradient is None else gradient.detach().to(tensor.device, copy=True)


def _restore_tensor(tensor: torch.Tensor, data: torch.Tensor, gradient: Any, requires_grad: bool) -> None:
    if not tensor.is_leaf:  # It was written with something that needs a gradient.
        tensor.detach_()
    tensor.grad, tensor.data = None, data
    tensor.requires_grad, tensor.grad = requires_grad, gradient


def _refill(container: Any, saved: Any) -> None:
    if list(map(id, _flat(container))) != list(map(id, _flat(saved))):  # Some refuse every change.
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _flat(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
