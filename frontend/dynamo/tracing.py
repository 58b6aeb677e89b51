"""From Dynamo's graph of PyTorch calls to graphs of ATen ops.

Plain inference takes one trace, which also keeps `linear`, attention and the like whole. All else goes
through AOTAutograd, which traces at least twice but knows gradients, autocast and aliased inputs.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from devir.dialect.diagnostics import CompileError
from devir.frontend import torch_internals as internals
from devir.frontend.aliasing.aliases import Aliases
from devir.frontend.aliasing.writes import is_write, mark_write, mark_writes
from devir.frontend.capture.graphs import flattened
from devir.frontend.dynamo.attention import restore_attention
from devir.frontend.dynamo.fallback import Function, announce, or_in_pytorch
from devir.frontend.dynamo.partition import Partition, depends_on_data
from devir.frontend.dynamo.segment import Compiler
from devir.frontend.translate.symbols import SYMBOLIC
from devir.runtime.errors import ArgumentError

aten = torch.ops.aten

_NO_SWITCHES = (operator.setitem, internals.log_api_usage_once)
# `x.data = y` is among these, which give a tensor other memory.
_REBINDS = (torch.Tensor.set_, "set_")


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Function:
    return or_in_pytorch(lambda: _compile(module, inputs, compiler), module)


def _compile(module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Function:
    weights = {
        position: value
        for position, (node, value) in enumerate(zip(_placeholders(module), inputs, strict=True))
        if compiler.packs and _is_weight(node, value)
    }
    if _is_plain_inference(module, inputs) and (function := _traced_once(module, inputs, weights, compiler)):
        return torch.compiler.disable(function)

    def inference(functional: fx.GraphModule, examples: Sequence[Any]) -> Any:
        # AOTAutograd passes other inputs than Dynamo's if it has merged aliases or unwrapped subclasses.
        static = internals.TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
        is_same = len(examples) == len(inputs) and all(map(_is_plain, inputs)) and not _share_memory(inputs)
        known = {position: weights[position] for position in static if is_same and position in weights}
        return _compile_functional(compiler, functional, examples, known)

    training = functools.partial(_compile_functional, compiler)
    with _without_gpu_libraries(inputs):
        return internals.compile_with_autograd(
            module,
            inputs,
            fw_compiler=training,
            bw_compiler=training,
            inference_compiler=inference,
            keep_inference_input_mutations=True,
        )


@contextlib.contextmanager
def _without_gpu_libraries(inputs: Sequence[Any]) -> Iterator[None]:
    """On a GPU, tracing would choose the kernels of cuDNN and FlashAttention, whose ops only PyTorch has."""
    with contextlib.ExitStack() as stack:
        if any(getattr(each, "is_cuda", False) for each in inputs):
            stack.enter_context(internals.ignore_backend_decomps())
            if _needs_grad(inputs):  # Otherwise attention is put back whole.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def _needs_grad(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)


def _placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="placeholder")


def _is_weight(node: fx.Node, value: Any) -> bool:
    """A parameter or buffer of fixed size."""
    is_kept = isinstance(value, torch.nn.Parameter) or node.meta.get("tensor_dict", {}).get(
        "_dynamo_static_input_type"
    )
    if not is_kept or not _is_plain(value):
        return False
    return all(isinstance(size, int) for size in node.meta["example_value"].shape)


def _is_plain(value: Any) -> bool:
    if not torch.is_tensor(value):
        return isinstance(value, int | torch.SymInt)
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def _share_memory(inputs: Sequence[Any]) -> bool:
    addresses = [internals.storage_address(each) for each in inputs if torch.is_tensor(each) and each.numel()]
    return len(set(addresses)) < len(addresses)


def _is_plain_inference(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    if _needs_grad(inputs) or internals.is_any_autocast_enabled() or not all(map(_is_plain, inputs)):
        return False
    for node in module.graph.nodes:
        example = node.meta.get("example_value")
        # A call that gives nothing may switch a mode such as autocast.
        is_switch = node.op.startswith("call") and example is None and node.target not in _NO_SWITCHES
        if (
            is_switch
            or node.target in _REBINDS
            or isinstance(example, torch.SymFloat)
            or depends_on_data(example)
        ):
            return False
    return True


def _traced_once(
    module: fx.GraphModule, inputs: Sequence[Any], weights: dict[int, torch.Tensor], compiler: Compiler
) -> Function | None:
    """None if the graph turns out to need AOTAutograd."""
    examples = [node.meta["example_value"] for node in _placeholders(module)]
    fake_mode = next((each.fake_mode for each in examples if isinstance(each, internals.FakeTensor)), None)
    if fake_mode is None:
        return None
    with (
        fake_mode,
        internals.enable_python_dispatcher(),
        internals.ignore_backend_decomps(),
        internals.preserve_node_meta(),
    ):
        traced = internals.make_fx(_Inference(module).run, pre_dispatch=True, _allow_non_fake_inputs=True)(
            *examples
        )
    graph = flattened(traced)
    try:
        if not all(map(_is_aten, graph.nodes)) or not mark_writes(graph):
            return None
    except CompileError:
        return None
    writes_inputs = any(node.op == "placeholder" for node in Aliases(graph).written)
    if writes_inputs and _share_memory(inputs):
        return None
    with internals.unset_fake_temporarily():
        partition = Partition(traced, graph, weights, compiler)
        if partition.in_pytorch and any(map(is_write, graph.nodes)):
            return None  # Writes are followed only within one program.
        return _minding_overlap(partition.compiled(), module) if writes_inputs else partition.compiled()


class _Inference(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # A trace does not see `.data`, which without gradients is `detach`.
        return super().call_function(
            torch.detach if target is internals.get_data_attribute else target, args, kwargs
        )


def _minding_overlap(program: Function, module: fx.GraphModule) -> Function:
    """Dynamo does not compile again when inputs begin to overlap. A program refuses them before it writes."""

    def run(*inputs: Any) -> Any:
        try:
            return program(*inputs)
        except ArgumentError as error:
            announce("calls whose inputs it cannot write to", str(error))
        return module.forward(*inputs)

    return run


def _is_aten(node: fx.Node) -> bool:
    if node.op != "call_function" or isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
        return True
    return isinstance(node.target, internals.OpOverload) or node.target is operator.getitem


def _compile_functional(
    compiler: Compiler,
    module: fx.GraphModule,
    _: Sequence[Any],
    weights: dict[int, torch.Tensor] | None = None,
) -> Any:
    """Compile one of AOTAutograd's graphs, which write only to their inputs and only at their end."""

    def compile() -> Function:
        graph = flattened(module)
        for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
            mark_write(node, aten.copy.default)
        restore_attention(graph)
        with internals.unset_fake_temporarily():
            return Partition(module, graph, weights or {}, compiler).compiled()

    return internals.boxed(or_in_pytorch(compile, module))
