"""From a module or function and its example inputs to an exported program."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from devir.frontend.graph.guards import Guards
from devir.frontend.origins import raised_at, refusal
from devir.frontend.state.changes import Changes, Watch
from devir.frontend.state.names import could_spell_name
from devir.frontend.state.sharing import is_dense_data
from devir.frontend.state.snapshot import Snapshot
from devir.frontend.state.stores import lend_attributes
from devir.frontend.state.unknown import UnknownUsed, changing_value
from devir.frontend.torch_internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    detect_fake_mode,
    preserve_node_meta,
    pytree,
    saved_guards,
    skipping_unused_records,
    watching_sizes_as_text,
)
from devir.frontend.tracing.conversions import converting_symbolically
from devir.frontend.tracing.entries import Entry, with_dicts
from devir.frontend.tracing.tracer import Tracer
from devir.runtime.errors import Error

_ROOT = "traced"
_SIZE_AS_KEY = (
    "a dynamic size, or a number from a tensor, is used here as a key or in a name, which a program cannot "
    "look up; make the size static, or compute the value on every call"
)


@dataclass
class Facts:
    """What devir's own tracing finds out, and export does not record."""

    entry: Entry
    tracer: Tracer
    names: dict[str, str] = field(default_factory=dict)  # the paths of the holder's own buffers
    changes: Changes = field(default_factory=Changes)
    guards: Guards = field(default_factory=Guards)

    def path(self, exported: str) -> str:
        """The user's name for a submodule or tensor."""
        is_inside = f"{exported}.".startswith(f"{_ROOT}.")
        return exported[len(_ROOT) + 1 :] if is_inside else self.names.get(exported, exported)


def export(model: Snapshot, entry: Entry, tracer: Tracer) -> tuple[ExportedProgram, Facts]:
    """It leaves the model as it was."""
    facts = Facts(entry, tracer)
    holder, dynamic_shapes = _Holder(model, facts), entry.dynamic_shapes
    functions = model.functions() if dynamic_shapes is not None else ()
    with (
        model,
        converting_symbolically(functions),
        exporting(),
        preserve_node_meta(),
        skipping_unused_records(),
    ):
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a collection that knows the user's own tensors
            dynamic_shapes = dynamic_shapes.dynamic_shapes(holder, *entry.inputs)
        inputs = entry.nested(entry.examples)
        return torch.export.export(holder, *inputs, dynamic_shapes=dynamic_shapes, strict=False), facts


def restore_guards(program: ExportedProgram) -> None:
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
    except UnknownUsed as error:
        raise changing_value([error.path], raised_at(error)) from None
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
    if "unhashable type" in str(error) and "Sym" in str(error):
        return _SIZE_AS_KEY
    message = f"torch.export cannot trace the model: {type(error).__name__}: {str(error).strip()}"
    if "Cache" in message and "not a known type" in message:
        return f"{message}\nFor a Hugging Face model, pass use_cache=False."
    if "constant (1)" in message or "constant (0)" in message:
        return f"{message}\nA dynamic dimension needs an example of size 2 or more."
    return message


class _Holder(torch.nn.Module):
    """Calls the entry under the tracer, which has to be entered after export's own modes.

    Export makes an input of each of its parameters and buffers. So the tensors that the model reaches in any
    other way become buffers of the holder.
    """

    def __init__(self, model: Snapshot, facts: Facts) -> None:
        super().__init__()
        entry, tracer = facts.entry, facts.tracer
        if isinstance(owner := model.roots[0][1], torch.nn.Module):
            self.add_module(_ROOT, owner)
        for name, tensor in self._tensors().items():
            if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
                raise refusal(f"'{facts.path(name)}' has no data yet; load the model's weights first")
        known = set(map(id, self._tensors().values()))
        for path, tensor in model.tensors().items():
            if id(tensor) not in known and is_dense_data(tensor):
                known.add(id(tensor))
                self.register_buffer(name := f"held_{len(known)}", tensor)
                facts.names[name] = path
        real = self._tensors()

        def check_text(frame: FrameType) -> None:
            if could_spell_name(model, frame):
                raise refusal(_SIZE_AS_KEY)

        def forward(*args: Any, **kwargs: Any) -> Any:
            fakes, leaves = self._tensors(), pytree.tree_leaves((args, kwargs))
            for name, fake in fakes.items():
                tracer.represent(real[name], fake)
                lend_attributes(real[name], fake)
            originals = {id(fake): real[name] for name, fake in fakes.items()}
            args, kwargs = entry.arguments(leaves, tracer)
            shape_env = cast(Any, detect_fake_mode(leaves)).shape_env
            with model.again() as before, facts.guards.collecting(shape_env, tracer.is_suspended):
                watch = Watch(before, entry.signature.bind(*args, **kwargs).arguments, originals, tracer)
                with tracer.tracing(), _refusing_branches(), watching_sizes_as_text(check_text):
                    result = entry.function(*args, **kwargs)
                result, facts.changes = watch.finish(with_dicts(result))
            return result

        forward.__signature__ = entry.signature  # type: ignore[attr-defined]
        self.forward = forward

    def _tensors(self) -> dict[str, torch.Tensor]:
        named = self.named_parameters(remove_duplicate=False), self.named_buffers(remove_duplicate=False)
        return dict(itertools.chain(*named))
