"""PyTorch in: a module, a function or an exported program becomes a module of the dialect."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextvars import copy_context
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from devir.dialect.module import Module
from devir.frontend.capture.exporting import Facts, export, restore_guards
from devir.frontend.state.names import could_spell_name
from devir.frontend.state.repetition import check_repetition
from devir.frontend.state.sharing import Separation, separate
from devir.frontend.state.snapshot import Snapshot
from devir.frontend.state.unknown import Unknown
from devir.frontend.traces import Trace, check_arrays, find_state
from devir.frontend.tracing.entries import Entry, entries_of
from devir.frontend.tracing.tracer import Tracer
from devir.frontend.translate.importer import ModelTensor, import_graph
from devir.runtime.call.convention import CallingConvention
from devir.runtime.errors import ArgumentError

Imported = tuple[Module, dict[str, CallingConvention]]


def import_model(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    open_devices: bool = False,
) -> tuple[Module, CallingConvention]:
    """The model as IR, and how to call it.

    Each op states the device that it has in eager PyTorch. With `open_devices`, only the arguments, the
    results and what the user put on a named device do.
    """
    if not isinstance(model, ExportedProgram):
        module, conventions = _import(
            model, {"main": Entry(model, args, kwargs, dynamic_shapes)}, open_devices
        )
    elif dynamic_shapes is None:
        restore_guards(model)
        trace = Trace(model, None, {})
        module, conventions = _build({"main": trace}, find_state([trace]), open_devices)
    else:
        raise ArgumentError("an ExportedProgram's sizes are settled; give dynamic_shapes to torch.export")
    return module, conventions["main"]


def import_entries(
    model: Any, entries: Mapping[str, Mapping[str, Any]], open_devices: bool = False
) -> Imported:
    """A function for each of the model's methods in `entries`, and how to call each.

    A tensor that any of them writes to is state, under one name, in all that use it.
    """
    return _import(model, entries_of(model, entries), open_devices)


def _import(model: Any, entries: Mapping[str, Entry], open_devices: bool) -> Imported:
    owner, tracer = getattr(model, "__self__", model), Tracer(open_devices)
    with Snapshot([("", owner), *(("", entry.function) for entry in entries.values())]) as original:
        _stand_in(original, tracer)
        exported, separations = _export(original, entries, tracer)
        held: dict[Any, ModelTensor] = {}
        traces = {name: Trace(*each, held) for name, each in exported.items()}
        state = find_state(traces.values(), separations, tracer.values.read)
        check_arrays(original, traces.values())
        imported = _build(traces, state, open_devices)
        changes = [trace.changes for trace in traces.values()]
        copy_context().run(check_repetition, original, entries.values(), changes, state, tracer)
    return imported


def _stand_in(model: Snapshot, tracer: Tracer) -> None:
    """Replace what tracing must not touch: a tensor on a GPU, and an iterator, which cannot be put back."""
    for path, tensor in model.tensors().items():
        if tracer.host_copy(tensor) is not tensor:
            model.assign(path, tracer.host_copy(tensor))
    for path in model.iterators():
        model.assign(path, Unknown(path, partial(could_spell_name, model)))


def _export(
    original: Snapshot, entries: Mapping[str, Entry], tracer: Tracer
) -> tuple[dict[str, tuple[ExportedProgram, Facts]], list[Separation]]:
    """All are exported again if a tensor that one assigns to turns out to need memory of its own."""
    separations: list[Separation] = []
    while True:
        model = original.again()
        # A context variable that had no value cannot be put back, so each call has a context of its own.
        exported = {name: copy_context().run(export, model, entry, tracer) for name, entry in entries.items()}
        assignments = [each for _, facts in exported.values() for each in facts.changes.assignments]
        if not (made := separate(model, assignments, tracer)):
            return exported, separations
        separations += made


def _build(traces: Mapping[str, Trace], state: Collection[Any], open_devices: bool) -> Imported:
    module, conventions = Module.empty(), {}
    for name, trace in traces.items():
        aten, conventions[name] = trace.described(name, state)
        import_graph(aten, open_devices, module)
    return module, conventions
