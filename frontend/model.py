"""PyTorch in: a module, a function or an exported program becomes a module of the dialect."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from devir.dialect.module import Module
from devir.frontend.aliasing.strides import deciding_inputs, layout_rule
from devir.frontend.capture.convention import parameters_of, tree_of
from devir.frontend.capture.exporting import Capture, capture
from devir.frontend.capture.functional import flattened, functional_graph
from devir.frontend.origins import refusal
from devir.frontend.translate.importer import Source, Weight, import_graph, leaf_of
from devir.runtime.call.convention import CallingConvention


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
    captured = capture(model, args, kwargs, dynamic_shapes)
    graph = flattened(captured.program.graph_module)
    deciding = deciding_inputs(graph)
    program, graph = functional_graph(captured.program, graph)
    captured = replace(captured, program=program)
    inputs, weights = _sort_inputs(captured, graph)
    parameters, names = parameters_of(captured, [leaf_of(node) for node in inputs])
    source = Source(
        graph,
        {name: (inputs[at], captured.input_devices.get(at)) for at, name in names.items()},
        weights,
        program.range_constraints,
        [entry.fqn for entry in program.module_call_graph],
        captured.path,
        has_notes=captured.tracer is not None,
    )
    module = import_graph(source, open_devices)
    outputs: Any = graph.output_node().args[0]
    result = tree_of(program.call_spec.out_spec, map(leaf_of, outputs))
    placeholders = graph.find_nodes(op="placeholder")
    decided = {placeholders[at]: calls for at, calls in deciding.items()}
    layouts = tuple(
        layout_rule(position, node.meta["val"], decided[node])
        for position, (node, _) in enumerate(source.arguments.values())
        if node in decided and torch.is_tensor(node.meta["val"])
    )
    return module, CallingConvention(tuple(parameters), result, "torch", layouts)


def _sort_inputs(captured: Capture, graph: fx.Graph) -> tuple[list[fx.Node], dict[fx.Node, Weight]]:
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
            weights[node] = Weight(captured.path(spec.target or ""), tensor, captured.device_of(tensor))
        else:
            node.replace_all_uses_with(firsts[_identity(tensor)])
    return inputs, weights


def _identity(tensor: torch.Tensor) -> Any:
    if tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
