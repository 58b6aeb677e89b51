"""Makes an exported program one flat graph of pure ops.

An in-place op becomes its pure twin, marked as a write to its first operand, and `memory` does the rest.
Only where that cannot be done does PyTorch trace the model again, which costs as much as the export.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind

from devir.frontend.capture.exporting import exporting
from devir.frontend.origins import position_of, refusal
from devir.frontend.torch_internals import OpOverload, StorageWeakRef, is_mutable, name_of, pytree, schema_of

aten, higher_order = torch.ops.aten, torch.ops.higher_order

_AUTOGRAD_ONLY = (aten.detach_.default, aten.requires_grad_.default)
_WRITE = "devir_write"


def functional_graph(program: ExportedProgram, graph: fx.Graph) -> tuple[ExportedProgram, fx.Graph]:
    """A pure graph that returns the user's results, and the program that describes its inputs.

    `graph` is the program's own, flattened, and is changed.
    """
    autocasts = torch.is_autocast_enabled("cpu") or graph.find_nodes(
        op="call_function", target=higher_order.wrap_with_autocast
    )
    if not mark_writes(graph) or autocasts:
        with exporting(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own use of LeafSpec.
            program = program.run_decompositions({})
        graph = flattened(program.graph_module)
    _write_mutations(graph, program.graph_signature)
    return program, graph


def is_write(node: fx.Node) -> bool:
    return _WRITE in node.meta


def mark_write(node: fx.Node, twin: OpOverload) -> None:
    node.meta[_WRITE], node.target = node.target, twin


def eager_target(node: fx.Node) -> Any:
    """The node's op, but in place again if it is a write."""
    return node.meta.get(_WRITE, node.target)


def _write_mutations(graph: fx.Graph, signature: ExportGraphSignature) -> None:
    """A program that PyTorch has made pure returns the new values of its inputs and buffers."""
    placeholders = zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
    inputs = {spec.target or spec.arg.name: node for spec, node in placeholders}
    output: Any = graph.output_node()
    if all(spec.kind is OutputKind.USER_OUTPUT for spec in signature.output_specs):
        return
    with graph.inserting_before(output):
        # Each keeps its value, whatever the writes do to the tensors that it may be a view of.
        values = fx.map_arg(output.args[0], lambda node: _detached(graph, node))
        results = []
        for spec, value in zip(signature.output_specs, values, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(value)
            elif spec.target in inputs:
                write = graph.call_function(aten.copy.default, (inputs[spec.target], value))
                write.meta = value.meta | {"val": inputs[spec.target].meta["val"], _WRITE: aten.copy_.default}
            else:
                raise refusal("the model has side effects or gradients, which cannot be compiled")
    output.args = (results,)


def _detached(graph: fx.Graph, node: fx.Node) -> fx.Node:
    if not torch.is_tensor(node.meta.get("val")):
        return node
    clone = graph.call_function(aten.clone.default, (node,))
    clone.meta = node.meta | {"val": node.meta["val"].clone()}
    return clone


def flattened(module: fx.GraphModule) -> fx.Graph:
    graph = fx.Graph()
    graph.output(_copy_into(graph, module, None))
    return graph


def _copy_into(graph: fx.Graph, module: fx.GraphModule, arguments: Sequence[Any] | None) -> Any:
    """Copy the nodes, with those of `no_grad` blocks and of disabled `autocast` blocks in line."""
    copies: dict[fx.Node, Any] = {}
    if arguments is not None:
        copies.update(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        if node in copies or node.op == "output":
            continue
        if block := _plain_block(node):
            body, *operands = block
            inner = getattr(module, body.target)
            copies[node] = _copy_into(graph, inner, fx.map_arg(operands, copies.__getitem__))
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], tuple | list):
            copies[node] = copies[node.args[0]][node.args[1]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.map_arg(module.graph.output_node().args[0], copies.__getitem__)


def _plain_block(node: fx.Node) -> tuple[Any, ...]:
    if node.target is higher_order.wrap_with_set_grad_enabled:
        return node.args[1:]
    if node.target is higher_order.wrap_with_autocast and not node.args[2]:
        return node.args[4:]
    return ()


def mark_writes(graph: fx.Graph) -> bool:
    """Replace in-place ops by their twins, and say whether all could be."""
    is_pure = True
    for node in graph.nodes:
        op: Any = node.target
        if op in _AUTOGRAD_ONLY:
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
        elif is_mutable(op):
            written = storages(node.args[0]) if schema_of(op).arguments[0].is_write else []
            # A program that was loaded from a file no longer shows which tensors share memory.
            twin = _twin(node) if len(written) == 1 and written == storages(node) else None
            if torch.Tag.inplace_view in op.tags and node.all_input_nodes[0].op == "placeholder":
                message = f"{op} changes the shape or strides of an input or buffer; use a view of it instead"
                raise refusal(message, position_of(node))
            if twin is None or (torch.Tag.inplace_view in op.tags and not twin.is_view):
                is_pure = False
            elif twin.is_view:
                node.target = twin
            else:
                mark_write(node, twin)
        elif isinstance(op, OpOverload) and _updates_statistics(node):
            is_pure = False
    return is_pure


def _updates_statistics(node: Any) -> bool:
    """The schemas of batch norm and its kin hide that they write to their running statistics."""
    names = (argument.name for argument in schema_of(node.target).arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    is_training = given.get("training") or given.get("use_input_stats")
    return (
        bool(is_training)
        and given.get("running_mean") is not None
        and "functional" not in name_of(node.target)
    )


def storages(node: Any) -> list[StorageWeakRef]:
    values = pytree.tree_leaves(fx.map_arg(node, lambda each: each.meta.get("val")))
    return [
        StorageWeakRef(value.untyped_storage())
        for value in values
        if isinstance(value, torch.Tensor) and value.layout is torch.strided
    ]


def _twin(node: Any) -> OpOverload | None:
    """The pure op that gives the same result as an in-place one."""
    name = name_of(node.target)
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    twin = getattr(getattr(aten, name, None), schema_of(node.target).overload_name or "default", None)
    if twin is None or node.target.namespace != "aten" or _parameters(twin) != _parameters(node.target):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    if torch.Tag.pointwise in twin.tags and len(node.all_input_nodes) > 1:
        return twin if twin(*args, **kwargs).dtype == args[0].dtype else None  # It may promote further.
    return twin


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema_of(op).arguments]
