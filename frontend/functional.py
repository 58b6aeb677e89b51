"""Makes an exported program one flat graph in which nothing is written in place.

PyTorch does that by tracing again, which costs as much as the export. Most models need less: their
in-place ops write to tensors that nothing else looks at, and each can become its pure twin.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from devir.dialect.diagnostics import CompileError
from devir.frontend.capture import NO_STATE, Capture, exporting
from devir.frontend.notes import position_of, refusal

aten, higher_order = torch.ops.aten, torch.ops.higher_order

_AUTOGRAD_ONLY = (aten.detach_.default, aten.requires_grad_.default)


def functional_graph(captured: Capture) -> tuple[ExportedProgram, fx.Graph]:
    """The graph, and the program whose signature describes it. The captured program is left as it is."""
    program = captured.program
    graph = _flattened(program.graph_module)
    autocasts = torch.is_autocast_enabled("cpu") or graph.find_nodes(
        op="call_function", target=higher_order.wrap_with_autocast
    )
    if not _made_pure(graph, captured) or autocasts:
        with exporting(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own use of LeafSpec.
            program = program.run_decompositions({})
        graph = _flattened(program.graph_module)
    outputs: Any = graph.output_node().args[0]
    inputs = {spec.target or spec.arg.name: spec for spec in program.graph_signature.input_specs}
    for spec, node in zip(program.graph_signature.output_specs, outputs, strict=True):
        if spec.kind is not OutputKind.USER_OUTPUT:
            if spec.target not in inputs:
                raise refusal("the model has side effects or gradients, which cannot be compiled")
            raise _written(inputs[spec.target], node, captured)
    return program, graph


def _flattened(module: fx.GraphModule) -> fx.Graph:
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


def _made_pure(graph: fx.Graph, captured: Capture) -> bool:
    """Replace in-place ops by their twins, and say whether that was sound for all of them."""
    order = {node: at for at, node in enumerate(graph.nodes)}
    specs = zip(graph.find_nodes(op="placeholder"), captured.program.graph_signature.input_specs, strict=True)
    inputs = {storage: spec for node, spec in specs for storage in _storages(node)}
    last_read: dict[StorageWeakRef, int] = {}  # through any view that exists so far
    is_pure = True
    for node, at in order.items():
        if node.target in _AUTOGRAD_ONLY:
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
        elif isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            written = _storages(node.args[0]) if torch.Tag.inplace in node.target.tags else []
            for storage in filter(inputs.__contains__, written):
                raise _written(inputs[storage], node, captured)
            # A program that was loaded from a file no longer shows which tensors share memory.
            is_unseen = len(written) == 1 and written == _storages(node) and last_read[written[0]] <= at
            if is_unseen and (twin := _twin(node)):
                node.target = twin
            else:
                is_pure = False
        last_use = max((order[user] for user in node.users), default=at)
        for storage in _storages(node):
            last_read[storage] = max(last_read.get(storage, at), last_use)
    return is_pure


def _storages(node: Any) -> list[StorageWeakRef]:
    values = pytree.tree_leaves(fx.map_arg(node, lambda each: each.meta.get("val")))
    return [
        StorageWeakRef(value.untyped_storage())
        for value in values
        if isinstance(value, torch.Tensor) and value.layout is torch.strided
    ]


def _twin(node: Any) -> OpOverload | None:
    """The pure op that gives the same result as an in-place one."""
    name = node.target._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    twin = getattr(getattr(aten, name, None), node.target._overloadname, None)
    if twin is None or node.target.namespace != "aten" or _parameters(twin) != _parameters(node.target):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    if torch.Tag.pointwise in twin.tags and len(node.all_input_nodes) > 1:
        return twin if twin(*args, **kwargs).dtype == args[0].dtype else None  # It may promote further.
    return twin


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]


def _written(spec: InputSpec, node: fx.Node, captured: Capture) -> CompileError:
    if spec.kind is InputKind.USER_INPUT:
        return refusal(f"the model writes to its input '{spec.arg.name}'; {NO_STATE}", position_of(node))
    kind = {InputKind.BUFFER: "buffer", InputKind.PARAMETER: "parameter"}.get(spec.kind, "tensor")
    message = f"the model writes to its {kind} '{captured.path(spec.target or '')}'; {NO_STATE}"
    return refusal(f"{message}, or call model.eval() if it is in training mode", position_of(node))
