"""PyTorch in: a module, a function or an exported program becomes a module of the dialect."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export.graph_signature import InputKind

from devir.dialect.module import Module
from devir.frontend.aliasing.aliases import Aliases
from devir.frontend.aliasing.strides import deciding_inputs, layout_rule
from devir.frontend.capture.convention import parameters_of, tree_of
from devir.frontend.capture.entries import Entry, entries_of
from devir.frontend.capture.exporting import Capture, capture
from devir.frontend.capture.functional import functional_graph
from devir.frontend.capture.tracer import Tracer
from devir.frontend.origins import position_of, refusal
from devir.frontend.translate.importer import AtenGraph, ModelTensor, import_graph, leaf_of
from devir.runtime.call.convention import CallingConvention
from devir.runtime.interop.libraries import host_array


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
    module, conventions = _import({"main": Entry(model, args, kwargs, dynamic_shapes)}, open_devices)
    return module, conventions["main"]


def import_entries(
    model: Any, entries: Mapping[str, Mapping[str, Any]], open_devices: bool = False
) -> tuple[Module, dict[str, CallingConvention]]:
    """A function for each of the model's methods in `entries`, and how to call each.

    A tensor that any of them writes to is state, under one name, in all that use it.
    """
    return _import(entries_of(model, entries), open_devices)


def _import(entries: Mapping[str, Entry], open_devices: bool) -> tuple[Module, dict[str, CallingConvention]]:
    tracer, held = Tracer(), dict[Any, ModelTensor]()
    traces = {
        name: _Trace(capture(each.function, each.args, each.kwargs, each.dynamic_shapes, tracer), held)
        for name, each in entries.items()
    }
    state = _state_of(traces.values())
    module, conventions = Module.empty(), {}
    for name, trace in traces.items():
        aten, conventions[name] = trace.described(name, state)
        import_graph(aten, open_devices, module)
    return module, conventions


class _Trace:
    """One entry's pure graph. `held` has the model's tensors by their memory, for all entries."""

    def __init__(self, captured: Capture, held: dict[Any, ModelTensor]) -> None:
        self.captured, self.graph = captured, functional_graph(captured.program)
        self.deciding = deciding_inputs(self.graph)
        self.inputs, self.weights = _sort_inputs(self.captured, self.graph, held)

    def described(self, name: str, state: Collection[int]) -> tuple[AtenGraph, CallingConvention]:
        captured, graph, program = self.captured, self.graph, self.captured.program
        parameters, names = parameters_of(captured, [leaf_of(node) for node in self.inputs])
        aten = AtenGraph(
            graph,
            {name: (self.inputs[at], captured.input_devices.get(at)) for at, name in names.items()},
            self.weights,
            program.range_constraints,
            [entry.fqn for entry in program.module_call_graph],
            captured.path,
            has_origins=captured.tracer is not None,
            state={node for node, held in self.weights.items() if node.users and id(held) in state},
            name=name,
        )
        outputs: Any = graph.output_node().args[0]
        result = tree_of(program.call_spec.out_spec, map(leaf_of, outputs))
        placeholders = graph.find_nodes(op="placeholder")
        decided = {placeholders[at]: calls for at, calls in self.deciding.items()}
        layouts = tuple(
            layout_rule(position, node.meta["val"], decided[node])
            for position, (node, _) in enumerate(aten.arguments.values())
            if node in decided and torch.is_tensor(node.meta["val"])
        )
        return aten, CallingConvention(tuple(parameters), result, "torch", layouts)


def _state_of(traces: Collection[_Trace]) -> set[int]:
    """The ids of the model's tensors that some entry writes to."""
    used = [held for trace in traces for node, held in trace.weights.items() if node.users]
    state = set()
    for trace in traces:
        for node, write in Aliases(trace.graph).written.items():
            if held := trace.weights.get(node):
                state.add(id(held))
                for other in used:
                    if other is not held and _overlap(held.tensor, other.tensor):
                        raise refusal(
                            f"'{held.name}' and '{other.name}' overlap in memory, and the model writes to "
                            f"'{held.name}'; clone one of them",
                            position_of(write),
                        )
    return state


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.layout is not torch.strided or b.layout is not torch.strided:
        return False
    is_near = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return is_near and np.shares_memory(host_array(a), host_array(b))


def _sort_inputs(
    captured: Capture, graph: fx.Graph, held: dict[Any, ModelTensor]
) -> tuple[list[fx.Node], dict[fx.Node, ModelTensor]]:
    """The user's inputs, and the weights. Those that are tied become one."""
    program, inputs, weights = captured.program, [], {}
    stored: dict[Any, Any] = {**program.state_dict, **program.constants}
    firsts: dict[Any, fx.Node] = {}
    for node, spec in zip(
        graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    ):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(node)
            node.meta.setdefault("val", getattr(spec.arg, "value", None))
        elif not isinstance(tensor := stored.get(spec.target), torch.Tensor):
            raise refusal(f"the model holds '{spec.arg.name}', which is not a tensor and cannot be compiled")
        elif firsts.setdefault(_identity(tensor), node) is node:
            found = ModelTensor(captured.path(spec.target or ""), tensor, captured.device_of(tensor))
            weights[node] = held.setdefault(_identity(tensor), found)
        else:
            node.replace_all_uses_with(firsts[_identity(tensor)])
    return inputs, weights


def _identity(tensor: torch.Tensor) -> Any:
    if tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
