"""One entry of a model as a pure graph, with its inputs and weights told apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from devir.dialect.diagnostics import Position
from devir.frontend.aliasing.aliases import Aliases
from devir.frontend.aliasing.strides import deciding_inputs, deciding_shared, layout_rule, stride_sources
from devir.frontend.capture.convention import parameters_of, tree_of
from devir.frontend.capture.exporting import Facts
from devir.frontend.capture.functional import functional_graph
from devir.frontend.graph.guards import Guards
from devir.frontend.origins import position_of, refusal
from devir.frontend.state.changes import ASSIGNMENT, Changes
from devir.frontend.state.sharing import (
    Separation,
    check_assignment,
    check_separations,
    check_written,
    identity,
    lacks_data,
    overlap,
    overlaps_array,
)
from devir.frontend.state.snapshot import Snapshot
from devir.frontend.translate.importer import AtenGraph, ModelTensor, leaf_of
from devir.runtime.call.convention import CallingConvention
from devir.runtime.device import Device


class Trace:
    """`held` has the model's tensors by their identities, and is shared by all of its entries.

    A program that the user exported has no `facts`.
    """

    def __init__(self, program: ExportedProgram, facts: Facts | None, held: dict[Any, ModelTensor]) -> None:
        self.program, self.facts, self.graph = program, facts, functional_graph(program)
        self._path: Callable[[str], str] = facts.path if facts else str
        self.changes = facts.changes if facts else Changes()
        self._inputs: list[fx.Node] = []
        self.weights: dict[fx.Node, ModelTensor] = {}
        self._sort_placeholders(held)
        self.deciding = deciding_inputs(self.graph, facts is not None and not facts.tracer.has_read_strides)

    def _sort_placeholders(self, held: dict[Any, ModelTensor]) -> None:
        """Weights that are tied become one."""
        facts, program = self.facts, self.program
        stored: dict[Any, Any] = {**program.state_dict, **program.constants}
        firsts: dict[Any, fx.Node] = {}
        placeholders = self.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                self._inputs.append(node)
                node.meta.setdefault("val", getattr(spec.arg, "value", None))
            elif not isinstance(tensor := stored.get(spec.target), torch.Tensor):
                raise refusal(
                    f"the model holds '{spec.arg.name}', which is not a tensor and cannot be compiled"
                )
            elif node.users and lacks_data(tensor):
                raise refusal(
                    f"'{self._path(spec.target or '')}' is a meta or fake tensor, and has no data; "
                    "give devir.compile the model itself, with its weights loaded"
                )
            elif firsts.setdefault(identity(tensor), node) is node:
                device = facts.tracer.device_of(tensor) if facts else Device.of(node.meta["val"].device)
                found = ModelTensor(self._path(spec.target or ""), tensor, device)
                self.weights[node] = held.setdefault(identity(tensor), found)
            else:
                node.replace_all_uses_with(firsts[identity(tensor)])

    def writes(self) -> list[tuple[ModelTensor, fx.Node]]:
        """The writes to the model's tensors, each with its tensor."""
        return [
            (self.weights[base], write)
            for write, base in Aliases(self.graph).writes.items()
            if base in self.weights
        ]

    def assigned(self) -> dict[Any, fx.Node]:
        """The new values of the model's tensors, by their identities. Each is written through a clone."""
        return {
            identity(held.tensor): write.all_input_nodes[-1].all_input_nodes[0]
            for held, write in self.writes()
            if is_assignment(write)
        }

    def identities(self, nodes: Iterable[fx.Node]) -> set[Any]:
        """Those of the model's tensors among `nodes`."""
        return {identity(self.weights[node].tensor) for node in nodes if node in self.weights}

    def written_literals(self) -> list[torch.Tensor]:
        """The tensors that it makes of Python data or NumPy arrays, and then writes to."""
        made = (
            base
            for base in Aliases(self.graph).written
            if base.target is torch.ops.aten.lift_fresh_copy.default
        )
        return [self.weights[node.all_input_nodes[0]].tensor for node in made]

    def read(self) -> list[ModelTensor]:
        """The model's tensors that it does more with than assign to."""
        return [held for node, held in self.weights.items() if not all(map(is_assignment, node.users))]

    def drop_assignments(self, kept: Collection[Any]) -> None:
        """Keep only those to the tensors that have these identities."""
        for held, write in self.writes():
            if is_assignment(write) and identity(held.tensor) not in kept:
                self.graph.erase_node(write)

    def described(self, name: str, state: Collection[Any]) -> tuple[AtenGraph, CallingConvention]:
        facts, program = self.facts, self.program
        signature, devices = (facts.entry.signature, facts.entry.devices) if facts else (None, {})
        guards = facts.guards if facts else Guards()
        parameters, names = parameters_of(program, signature, [leaf_of(node) for node in self._inputs])
        deciding = [node for source, calls in self.deciding.items() for node in (source, *calls)]
        aten = AtenGraph(
            self.graph,
            {name: (self._inputs[at], devices.get(at)) for at, name in names.items()},
            self.weights,
            program.range_constraints,
            [entry.fqn for entry in program.module_call_graph],
            self._path,
            has_origins=facts is not None,
            state={
                node for node, held in self.weights.items() if node.users and identity(held.tensor) in state
            },
            name=name,
            tensors=[spec.target for spec in program.graph_signature.input_specs if spec.target],
            assumptions=guards.needed + guards.of_layouts_of(node.meta.get("val") for node in deciding),
        )
        outputs: Any = self.graph.output_node().args[0]
        result = tree_of(program.call_spec.out_spec, map(leaf_of, outputs))
        layouts = tuple(
            layout_rule(position, node.meta["val"], self.deciding[node])
            for position, (node, _) in enumerate(aten.arguments.values())
            if node in self.deciding and torch.is_tensor(node.meta["val"])
        )
        return aten, CallingConvention(tuple(parameters), result, "torch", layouts)


def is_assignment(write: fx.Node) -> bool:
    return ASSIGNMENT in write.meta.get("custom", {})


def find_state(
    traces: Collection[Trace],
    separations: Iterable[Separation] = (),
    read_in_python: Collection[tuple[torch.Tensor, Position]] = (),
) -> set[Any]:
    """The identities of the model's tensors that a program has to keep. It refuses those that it cannot."""
    read = {identity(held.tensor): held for trace in traces for held in trace.read()}
    for trace in traces:
        trace.drop_assignments(kept=read.keys() | {identity(tensor) for tensor, _ in read_in_python})
    writes = [pair for trace in traces for pair in trace.writes()]
    state = {identity(held.tensor): (held, write) for held, write in writes}
    for held, write in state.values():
        others = {other.name: other.tensor for other in read.values() if other is not held}
        check_written(held.name, held.tensor, others, position_of(write))
        for tensor, position in read_in_python:
            if overlap(tensor, held.tensor):
                message = f"the values of '{held.name}' change, so Python cannot read them; use tensor ops"
                raise refusal(message, position)
    in_place = [held.tensor for held, write in writes if not is_assignment(write)]
    check_separations(separations, in_place)
    assignments = [each for trace in traces for each in trace.changes.assignments]
    deciding = _deciding_tensors(traces, bool(in_place)) if assignments else set()
    for each in assignments:
        check_assignment(each, in_place, strides_decide=identity(each.old) in deciding)
    return set(state)


def _deciding_tensors(traces: Collection[Trace], writes_in_place: bool) -> set[Any]:
    """The identities of the model's tensors whose strides matter, in this call or in a later one."""
    found: set[Any] = set()
    # Where each tensor that is assigned to may get its next strides from.
    origins: dict[Any, set[Any]] = defaultdict(set)
    for trace in traces:
        assigned = trace.assigned()
        found |= trace.identities(trace.deciding)
        if writes_in_place:
            found |= trace.identities(deciding_shared(trace.graph, set(assigned.values())))
        for key, value in assigned.items():
            origins[key] |= trace.identities(stride_sources(value))
    while more := {origin for key in found for origin in origins[key]} - found:
        found |= more
    return found


def check_arrays(model: Snapshot, traces: Collection[Trace]) -> None:
    """A tensor may share the memory of one of the model's NumPy arrays, as long as neither changes."""
    written = [tensor for trace in traces for tensor in trace.written_literals()]
    written += [held.tensor for trace in traces for held, write in trace.writes() if not is_assignment(write)]
    read = [held.tensor for trace in traces for held in trace.read()]
    for path, slot in model.slots.items():
        if type(slot.value) is np.ndarray:
            has_changed = any(path in trace.changes.others for trace in traces)
            if any(overlaps_array(tensor, slot.value) for tensor in (read if has_changed else written)):
                raise refusal(
                    f"the model changes the NumPy array '{path}', whose memory it also uses as a tensor; "
                    "keep the values in a tensor alone"
                )
