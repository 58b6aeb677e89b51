"""From a module or function and its example inputs to an exported program."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from devir.frontend.capture.tracer import Tracer
from devir.frontend.origins import raised_at, refusal
from devir.frontend.torch_internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    detect_fake_mode,
    preserve_node_meta,
    pytree,
    reparametrize_module,
    saved_guards,
    statically_known_true,
    sym_eq,
)
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, Error
from devir.runtime.tensor import Tensor

_ROOT = "traced"


@dataclass
class Capture:
    """An exported program, with what export does not record. A user's own program has none of that."""

    program: ExportedProgram
    signature: inspect.Signature | None = None
    input_devices: dict[int, Device] = field(default_factory=dict)  # by position among the inputs' leaves
    tracer: Tracer | None = None

    def path(self, exported: str) -> str:
        """The user's name for a submodule or parameter."""
        if self.tracer is None or not f"{exported}.".startswith(f"{_ROOT}."):
            return exported
        return exported[len(_ROOT) + 1 :]

    def device_of(self, weight: torch.Tensor) -> Device:
        return self.tracer.device_of(weight) if self.tracer else Device.of(weight.device)


def capture(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, tracer: Tracer
) -> Capture:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise ArgumentError("an ExportedProgram's sizes are settled; give dynamic_shapes to torch.export")
        _restore_guards(model)
        return Capture(model)
    if not callable(model):
        raise ArgumentError(
            f"cannot compile a {type(model).__name__}; pass an nn.Module, a function or an ExportedProgram"
        )
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise ArgumentError("example inputs are a tuple of arguments and a dict of keywords, as in args=(x,)")
    inputs = tuple(args), dict(kwargs or {})
    leaves, nesting = pytree.tree_flatten(inputs)
    devices = {at: _device_of(leaf) for at, leaf in enumerate(leaves) if _is_tensor(leaf)}
    examples = [_example(leaf) if at in devices else leaf for at, leaf in enumerate(leaves)]
    holder = _Holder(model, tracer, devices)
    try:
        signature = inspect.signature(holder.forward)
        signature.bind(*inputs[0], **inputs[1])
    except TypeError as error:
        name = model.__qualname__ if inspect.ismethod(model) else "the model"
        raise ArgumentError(f"the example inputs do not fit {name}: {error}") from None
    with (
        exporting(),
        reparametrize_module(holder, holder.stand_ins),
        preserve_node_meta(),
    ):
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a collection that knows the user's own tensors
            dynamic_shapes = dynamic_shapes.dynamic_shapes(holder, *inputs)
        program = torch.export.export(
            holder, *nesting.unflatten(examples), dynamic_shapes=dynamic_shapes, strict=False
        )
    return Capture(program, signature, devices, tracer)


def _restore_guards(program: ExportedProgram) -> None:
    """A saved program has its assumptions about sizes only as code. Running that states them again."""
    specs = program.graph_signature.input_specs
    nodes = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    inputs = [node.meta.get("val") for node, spec in nodes if spec.kind is InputKind.USER_INPUT]
    fake_mode = detect_fake_mode(inputs)
    if fake_mode and fake_mode.shape_env and not fake_mode.shape_env.guards:
        with exporting():
            if guards := saved_guards(program):
                guards(*inputs)


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Traces for inference, and turns PyTorch's failures into devir's errors."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except Error:
        raise
    except Exception as error:
        raise refusal(_explained(error), raised_at(error)) from error


@contextlib.contextmanager
def _refusing_branches() -> Iterator[None]:
    """Export would print its whole graph for this error, and bury the message."""
    try:
        yield
    except GuardOnDataDependentSymNode as error:
        raise refusal(_explained(error), raised_at(error)) from error


def _explained(error: Exception) -> str:
    if isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
        return f"{error.func} gives a Python value or a shape that depends on data, which cannot be compiled"
    if isinstance(error, GuardOnDataDependentSymNode | PendingUnbackedSymbolNotFound):
        return (
            "a branch or a size here depends on a tensor's values, which cannot be compiled; use torch.where"
        )
    message = f"torch.export cannot trace the model: {type(error).__name__}: {str(error).strip()}"
    if "Cache" in message and "not a known type" in message:
        return f"{message}\nFor a Hugging Face model, pass use_cache=False."
    if "constant (1)" in message or "constant (0)" in message:
        return f"{message}\nA dynamic dimension needs an example of size 2 or more."
    return message


class _Holder(torch.nn.Module):
    """Calls the model under the tracer, which has to be entered after export's own modes."""

    def __init__(self, model: Any, tracer: Tracer, input_devices: Mapping[int, Device]) -> None:
        super().__init__()
        owner = getattr(model, "__self__", model)
        if isinstance(owner, torch.nn.Module):
            self.add_module(_ROOT, owner)
        state = self._state()
        for name, tensor in state.items():
            if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
                raise refusal(f"'{name[len(_ROOT) + 1 :]}' has no data yet; load the model's weights first")
        stand_ins = {name: tracer.stand_in(tensor) for name, tensor in state.items()}
        devices = {name: tracer.device_of(tensor) for name, tensor in stand_ins.items()}
        # Out of sight of export, which would take them for constants of the model.
        self._stand_ins = lambda: {name: new for name, new in stand_ins.items() if new is not state[name]}

        def forward(*args: Any, **kwargs: Any) -> Any:
            before, leaves = self._state(), pytree.tree_leaves((args, kwargs))
            for name, tensor in before.items():
                tracer.place(tensor, devices[name])
            for at, device in input_devices.items():
                tracer.place(leaves[at], device)
            with tracer.tracing(), _refusing_branches():
                result = model(*args, **kwargs)
                return self._assignments_as_writes(before, result, tracer)

        self.forward = _with_signature(
            forward, model.forward if isinstance(model, torch.nn.Module) else model
        )

    def _assignments_as_writes(self, before: Mapping[str, torch.Tensor], result: Any, tracer: Tracer) -> Any:
        """Make `self.buffer = new` a write to the buffer, which nothing else gets to see."""
        assigned = {name: new for name, new in self._state().items() if before.get(name) is not new}
        for name, new in assigned.items():
            old = before.get(name)
            if (
                old is None
                or old.dtype != new.dtype
                or not statically_known_true(sym_eq(old.shape, new.shape))
            ):
                raise refusal(
                    f"the model assigns a tensor of another shape or dtype to '{name[len(_ROOT) + 1 :]}'; "
                    "state keeps its shape, so make the buffer as large as it will get and write into it",
                    tracer.position_of(new),
                )
        if assigned:
            result, assigned = pytree.tree_map_only(torch.Tensor, torch.clone, (result, assigned))
        for name, new in assigned.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, before[name].copy_(new))
        return result

    @property
    def stand_ins(self) -> dict[str, torch.Tensor]:
        return self._stand_ins()

    def _state(self) -> dict[str, torch.Tensor]:
        return dict(
            itertools.chain(
                self.named_parameters(remove_duplicate=False), self.named_buffers(remove_duplicate=False)
            )
        )


def _with_signature(function: Any, original: Callable[..., Any]) -> Any:
    with contextlib.suppress(ValueError):  # Builtins such as torch.add have none.
        function.__signature__ = inspect.signature(original)
    return function


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | Tensor | np.ndarray | np.generic) and not isinstance(
        leaf, float | str
    )


def _device_of(example: Any) -> Device:
    return Device.of(getattr(example, "device", "cpu"))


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
