"""The functions to compile, each with its example inputs."""

from __future__ import annotations

import copy
import difflib
import inspect
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from devir.frontend.origins import refusal
from devir.frontend.torch_internals import pytree
from devir.frontend.tracing.tracer import Tracer
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError
from devir.runtime.tensor import Tensor

_EXAMPLE = "entries={'encode': dict(args=(x,))}"
_KEYS = ("args", "kwargs", "dynamic_shapes")


class Entry:
    """A function with its example inputs. `examples` are their leaves, with a host tensor for each tensor."""

    def __init__(self, function: Any, args: Any = (), kwargs: Any = None, dynamic_shapes: Any = None) -> None:
        if not callable(function):
            raise ArgumentError(
                f"cannot compile a {type(function).__name__}; "
                "pass an nn.Module, a function or an ExportedProgram"
            )
        if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
            raise ArgumentError(
                "example inputs are a tuple of arguments and a dict of keywords, as in args=(x,)"
            )
        self.function, self.dynamic_shapes = function, dynamic_shapes
        self._given = tuple(args), dict(kwargs or {})
        self.signature = _signature_of(function, *self._given)
        self.inputs = with_dicts(self._given)
        leaves, self._nesting = pytree.tree_flatten(self.inputs)
        self.devices = {
            at: Device.of(getattr(x, "device", "cpu")) for at, x in enumerate(leaves) if _is_tensor(x)
        }
        self.examples = [_example(leaf) if at in self.devices else leaf for at, leaf in enumerate(leaves)]

    def nested(self, leaves: Iterable[Any]) -> Any:
        """The args and kwargs that have these leaves, as export takes them."""
        return self._nesting.unflatten(leaves)

    def arguments(self, leaves: Sequence[Any], tracer: Tracer) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same as the function takes them, on the examples' devices."""
        for at, device in self.devices.items():
            tracer.place(leaves[at], device)
        return _like(self._given, self.nested(leaves))


def with_dicts(value: Any) -> Any:
    """A dict in place of each mapping that PyTorch would not look into, such as a `BatchEncoding`."""
    return pytree.tree_map_only(Mapping, lambda mapping: with_dicts(dict(mapping)), value)


def _like(original: Any, value: Any) -> Any:
    """Undoes `with_dicts`."""

    def rebuilt(old: Any, new: Any) -> Any:
        if not isinstance(old, MutableMapping):
            return new
        mapping = copy.copy(old)
        mapping.update(_like(dict(old), new))
        return mapping

    return pytree.tree_map(rebuilt, original, value)


def _signature_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # Builtins such as torch.add have none.
        signature = inspect.signature(lambda *args, **kwargs: None)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        name = function.__qualname__ if inspect.ismethod(function) else "the model"
        raise ArgumentError(f"the example inputs do not fit {name}: {error}") from None
    return signature


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | Tensor | np.ndarray | np.generic) and not isinstance(
        leaf, float | str
    )


def _example(given: Any) -> torch.Tensor:
    """A new host tensor like `given`, so that one tensor given twice is still two inputs."""
    dtype = getattr(torch, DType.of(given.dtype).name)
    if not isinstance(given, torch.Tensor):
        return torch.empty(given.shape, dtype=dtype, device="cpu")
    if given.layout is not torch.strided or given.is_nested:
        raise refusal(
            "an example input is a sparse or nested tensor, which cannot be compiled; make it dense"
        )
    with torch.inference_mode(False):
        return torch.empty_strided(given.shape, given.stride(), dtype=dtype, device="cpu")


def entries_of(model: Any, entries: Any) -> dict[str, Entry]:
    """What `entries=` asks for."""
    if isinstance(model, torch.export.ExportedProgram):
        raise ArgumentError("an ExportedProgram has one entry; leave out entries=, or pass the model itself")
    if not isinstance(entries, Mapping) or not entries:
        raise ArgumentError(f"entries must name at least one method of the model, as in {_EXAMPLE}")
    for name, given in entries.items():
        if not isinstance(given, Mapping):
            raise ArgumentError(
                f"entries[{name!r}] is a {type(given).__name__}; give a dict, as in {_EXAMPLE}"
            )
        if unknown := [key for key in given if key not in _KEYS]:
            raise ArgumentError(f"entries[{name!r}] has the key {unknown[0]!r}; it takes {', '.join(_KEYS)}")
    return {name: Entry(_method(model, name), **given) for name, given in entries.items()}


def _method(model: Any, name: Any) -> Any:
    if name == "forward" and isinstance(model, torch.nn.Module):
        return model  # Calling the module runs its hooks too.
    if not isinstance(name, str) or not callable(getattr(model, name, None)):
        public = [each for each in dir(model) if not each.startswith("_")]
        near = [
            each for each in difflib.get_close_matches(str(name), public) if callable(getattr(model, each))
        ]
        advice = f"did you mean {near[0]!r}?" if near else "the keys are the names of the model's methods"
        raise ArgumentError(
            f"entries names {name!r}, which is not a method of {type(model).__name__}; {advice}"
        )
    return getattr(model, name)
