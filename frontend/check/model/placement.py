"""Puts a model and its inputs on devices, as `model.to` or Accelerate's `dispatch_model` would."""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from devir.frontend.check.model.snapshot import holds_tensors
from devir.frontend.check.tracker import Record, Tracker, gpu, torch_device
from devir.frontend.device_rules import leading_device, tensors_in
from devir.runtime.device import CPU, Device
from devir.runtime.errors import ArgumentError

_NOT_MOVED = (type, types.ModuleType, torch.optim.Optimizer, DataLoader, Dataset)


def read_device(spec: Any) -> Device:
    device = Device.of(f"cuda:{spec}" if type(spec) is int else spec)
    return CPU if device.is_cpu else gpu(device.index or 0)


def read_device_map(model: nn.Module | None, device_map: Any) -> dict[str, Device]:
    if model is None or not isinstance(device_map, Mapping):
        raise ArgumentError("device_map needs an nn.Module, and a dict from its submodules' paths to devices")
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)} | model.state_dict().keys()
    paths |= {path for path, _ in model.named_buffers(remove_duplicate=False)}
    for path in device_map.keys() - paths:
        children = ", ".join(repr(name) for name, _ in model.named_children()) or "none"
        raise ArgumentError(
            f"device_map names {path!r}, which the model lacks; its submodules are {children}"
        )
    return {path: CPU if spec == "disk" else read_device(spec) for path, spec in device_map.items()}


def moved(value: Any, device: Device) -> Any:
    """A module's arguments or results, with their tensors on `device`. Other objects' tensors stay."""
    if isinstance(value, torch.Tensor | nn.utils.rnn.PackedSequence):
        return value.to(torch_device(device))  # type: ignore[arg-type]
    return _mapped(value, lambda item: moved(item, device))


def moved_input(value: Any, device: Device, parents: tuple[int, ...] = ()) -> Any:
    """As `moved`, and also what a user would move by hand. Objects, such as caches, are changed in place."""

    def move(item: Any) -> Any:
        return moved_input(item, device, (*parents, id(value)))

    if isinstance(value, torch.Tensor):
        return value.detach().to(str(device), copy=True).requires_grad_(value.requires_grad)
    if id(value) in parents or isinstance(value, _NOT_MOVED):
        return value
    if callable(getattr(value, "to", None)):
        result = value.to(str(device))
        return value if result is None else result
    if isinstance(value, tuple | list | MutableMapping):
        return _mapped(value, move)
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, move(getattr(value, field.name)))
    elif holds_tensors(value):
        vars(value).update(_mapped(vars(value), move))
    return value


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        items = [function(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = function(item)
        return result
    return value


def dispatch(tracker: Tracker, model: nn.Module, device_map: Mapping[str, Device]) -> None:
    """Each mapped module, and each below it that has weights, takes its arguments to its own device.

    Weights that are mapped to the CPU are only kept there: they visit the first GPU while their module runs.
    """
    main = leading_device(device_map.values())
    placed: set[int] = set()

    def mapped(path: str) -> Device:
        while path not in device_map:
            path = path.rpartition(".")[0]
        return device_map[path]

    for path, module in model.named_modules():
        own = dict([*module.named_parameters(path, False), *module.named_buffers(path, False)])
        device = main if mapped(path) is CPU or not path else mapped(path)
        visitors = []
        for name, tensor in own.items():
            is_offloaded = mapped(name) is CPU and isinstance(tensor, nn.Parameter)
            place = CPU if is_offloaded else main if mapped(name) is CPU else mapped(name)
            # A tied weight is wherever the module that is running wants it.
            if is_offloaded or id(tensor) in placed:
                visitors.append((tensor, main if is_offloaded else place))
            else:
                placed.add(id(tensor))
                tracker.set(tensor, Record.here(place, "the device_map"))
        if not path or path in device_map or module.state_dict():
            module.forward = _aligned(tracker, module.forward, device, visitors, returns=not path)


def _aligned(
    tracker: Tracker, forward: Any, device: Device, visitors: list[tuple[torch.Tensor, Device]], returns: bool
) -> Any:
    @functools.wraps(forward)
    def aligned(*args: Any, **kwargs: Any) -> Any:
        homes = [(tensor, tracker.record(tensor)) for tensor, _ in visitors]
        for tensor, place in visitors:
            tracker.set(tensor, Record.here(place, "the device_map"))
        result = forward(*moved(args, device), **moved(kwargs, device))
        for tensor, record in homes:
            tracker.set(tensor, record)
        inputs = tensors_in((args, kwargs)) if returns else []
        return moved(result, tracker.device(inputs[0])) if inputs else result

    return aligned
