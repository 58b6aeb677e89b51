"""Makes an exported program one flat graph, in which casts are ops and the only write is `copy_`."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind

from devir.frontend.aliasing.writes import mark_writes
from devir.frontend.capture.exporting import exporting
from devir.frontend.graph.decompositions import evaluating
from devir.frontend.graph.editing import fake_mode_of, flattened, insert
from devir.frontend.graph.masks import compute_on_all_rows
from devir.frontend.origins import refusal
from devir.frontend.tracing.autocast import insert_casts

aten = torch.ops.aten


def functional_graph(program: ExportedProgram) -> fx.Graph:
    """It returns the user's results. An op whose writes cannot be followed stays, to be refused later."""
    graph = flattened(program.graph_module)
    with exporting():
        with evaluating(fake_mode_of(graph)):
            _write_mutations(graph, program.graph_signature)
            insert_casts(graph)
            compute_on_all_rows(graph)
        mark_writes(graph)
    return graph


def _write_mutations(graph: fx.Graph, signature: ExportGraphSignature) -> None:
    """A program that PyTorch has made pure returns the new values of its inputs and buffers."""
    placeholders = zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
    inputs = {spec.target or spec.arg.name: node for spec, node in placeholders}
    output: Any = graph.output_node()
    if all(spec.kind is OutputKind.USER_OUTPUT for spec in signature.output_specs):
        return
    # Each keeps its value, whatever the writes do to the tensors that it may be a view of.
    values = fx.map_arg(output.args[0], lambda node: _detached(node, output))
    results = []
    for spec, value in zip(signature.output_specs, values, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.target in inputs:
            write = insert(output, aten.copy_.default, inputs[spec.target], value)
            write.meta = value.meta | write.meta
        else:
            raise refusal("the model has side effects or gradients, which cannot be compiled")
    output.args = (results,)


def _detached(node: fx.Node, output: fx.Node) -> fx.Node:
    if not torch.is_tensor(node.meta.get("val")):
        return node
    clone = insert(output, aten.clone.default, node)
    clone.meta = node.meta | clone.meta
    return clone
