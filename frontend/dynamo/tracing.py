"""From Dynamo's graph of PyTorch calls to graphs of ATen ops.

Plain inference takes one trace, which also keeps `linear`, attention and the like whole. All else goes
through AOTAutograd, which traces at least twice but knows gradients, autocast and aliased inputs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from devir.dialect.diagnostics import CompileError
from devir.frontend.aliasing.aliases import Aliases
from devir.frontend.aliasing.writes import is_write, mark_write, mark_writes
from devir.frontend.capture.graphs import flattened
from devir.frontend.dynamo.partition import Partition, depends_on_data
from devir.frontend.dynamo.segment import Compiler
from devir.frontend.translate.symbols import SYMBOLIC

aten = torch.ops.aten

_NO_SWITCHES = (operator.setitem, torch._C._log_api_usage_once)


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Callable[..., Any]:
    weights = {
        position: value
        for position, (node, value) in enumerate(zip(_placeholders(module), inputs, strict=True))
        if compiler.packs and _is_weight(node, value)
    }
    if _is_plain_inference(module, inputs) and (partition := _traced_once(module, inputs, weights, compiler)):
        return torch.compiler.disable(partition.compiled())

    def inference(functional: fx.GraphModule, examples: Sequence[Any]) -> Any:
        # AOTAutograd passes other inputs than Dynamo's if it has merged aliases or unwrapped subclasses.
        static = TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
        is_same = len(examples) == len(inputs) and all(map(_is_plain, inputs)) and not _share_memory(inputs)
        known = {position: weights[position] for position in static if is_same and position in weights}
        return _compile_functional(compiler, functional, examples, known)

    training = functools.partial(_compile_functional, compiler)
    return aot_autograd(
        fw_compiler=training,
        bw_compiler=training,
        inference_compiler=inference,
        keep_inference_input_mutations=True,
    )(module, inputs)


def _placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="placeholder")


def _is_weight(node: fx.Node, value: Any) -> bool:
    """A parameter or buffer whose changes can be noticed, which those made in inference mode cannot."""
    is_kept = isinstance(value, torch.nn.Parameter) or node.meta.get("tensor_dict", {}).get(
        "_dynamo_static_input_type"
    )
    if not is_kept or not _is_plain(value) or value.is_inference():
        return False
    return all(isinstance(size, int) for size in node.meta["example_value"].shape)


def _is_plain(value: Any) -> bool:
    if not torch.is_tensor(value):
        return isinstance(value, int | torch.SymInt)
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def _share_memory(inputs: Sequence[Any]) -> bool:
    addresses = [
        each.untyped_storage().data_ptr() for each in inputs if torch.is_tensor(each) and each.numel()
    ]
    return len(set(addresses)) < len(addresses)


def _is_plain_inference(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    needs_grad = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)
    if needs_grad or torch._C._is_any_autocast_enabled() or not all(map(_is_plain, inputs)):
        return False
    for node in module.graph.nodes:
        example = node.meta.get("example_value")
        # A call that gives nothing may switch a mode such as autocast.
        is_switch = node.op.startswith("call") and example is None and node.target not in _NO_SWITCHES
        if is_switch or isinstance(example, torch.SymFloat) or depends_on_data(example):
            return False
    return True


def _traced_once(
    module: fx.GraphModule, inputs: Sequence[Any], weights: dict[int, torch.Tensor], compiler: Compiler
) -> Partition | None:
    """None if the graph turns out to need AOTAutograd."""
    examples = [node.meta["example_value"] for node in _placeholders(module)]
    fake_mode = next((each.fake_mode for each in examples if isinstance(each, FakeTensor)), None)
    if fake_mode is None:
        return None
    with fake_mode, enable_python_dispatcher(), _ignore_backend_decomps(), preserve_node_meta():
        traced = make_fx(fx.Interpreter(module).run, pre_dispatch=True, _allow_non_fake_inputs=True)(
            *examples
        )
    graph = flattened(traced)
    try:
        if not all(map(_is_aten, graph.nodes)) or not mark_writes(graph):
            return None
    except CompileError:
        return None
    if any(node.op == "placeholder" for node in Aliases(graph).written) and _share_memory(inputs):
        return None
    with unset_fake_temporarily():
        partition = Partition(traced, graph, weights, compiler)
    # Writes are followed only within one program.
    return None if partition.in_pytorch and any(map(is_write, graph.nodes)) else partition


def _is_aten(node: fx.Node) -> bool:
    if node.op != "call_function" or isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
        return True
    return isinstance(node.target, OpOverload) or node.target is operator.getitem


def _compile_functional(
    compiler: Compiler,
    module: fx.GraphModule,
    _: Sequence[Any],
    weights: dict[int, torch.Tensor] | None = None,
) -> Any:
    """Compile one of AOTAutograd's graphs, which write only to their inputs and only at their end."""
    graph = flattened(module)
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        mark_write(node, aten.copy.default)
    for node in graph.find_nodes(
        op="call_function", target=aten._scaled_dot_product_flash_attention_for_cpu.default
    ):
        _restore_attention(node)
    with unset_fake_temporarily():
        return make_boxed_func(Partition(module, graph, weights or {}, compiler).compiled())


def _restore_attention(node: Any) -> None:
    """PyTorch has chosen a kernel of its own. Unless a gradient needs that one's second result, undo it."""
    parts = [user for user in node.users if user.users]
    if len(parts) != 1 or parts[0].args[1] != 0:
        return
    names = (argument.name for argument in node.target._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    (result,), unused = parts, [user for user in node.users if not user.users]
    result.target, result.args, result.kwargs = aten.scaled_dot_product_attention.default, (), given
    result.update_kwarg("enable_gqa", True)
    for spent in (*unused, node):
        node.graph.erase_node(spent)
