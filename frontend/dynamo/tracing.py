"""From Dynamo's graph of PyTorch calls to graphs of ATen ops.

Plain inference takes one trace, which also keeps `linear`, attention and the like whole. All else goes
through AOTAutograd, which traces at least twice but knows gradients and autocast.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from devir.dialect.diagnostics import CompileError
from devir.frontend import torch_internals as internals
from devir.frontend.aliasing.aliases import Aliases
from devir.frontend.aliasing.writes import is_write, mark_write, mark_writes
from devir.frontend.dynamo.attention import restore_attention
from devir.frontend.dynamo.calls import Inference, run_or_fall_back
from devir.frontend.dynamo.fallback import Function, announce, raising
from devir.frontend.dynamo.functionalization import (
    rebinds,
    relies_on_written_strides,
    remove_idle_dropouts,
    writes_to_overlapping_memory,
)
from devir.frontend.dynamo.inputs import (
    are_for_plain_inference,
    examples_of,
    is_plain,
    needs_grad,
    share_memory,
    weights_among,
)
from devir.frontend.dynamo.partition import Partition, depends_on_data
from devir.frontend.dynamo.segment import Compiler
from devir.frontend.graph.editing import flattened
from devir.frontend.graph.symbols import SYMBOLIC
from devir.frontend.origins import position_of
from devir.runtime.errors import Error

aten = torch.ops.aten

_NO_SWITCHES = (operator.setitem, internals.log_api_usage_once)


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Inference | Function:
    return _or_in_pytorch(lambda: _compile(module, inputs, compiler), module)


def _or_in_pytorch(compile: Callable[[], Any], module: fx.GraphModule) -> Any:
    """What `compile` gives or, if it fails, `module` as it is."""
    try:
        try:
            return compile()
        except Exception as error:
            if internals.is_dynamo_signal(error) or isinstance(error, Warning):
                raise
            cause = str(error).strip().partition("\n")[0]
            announce(
                _named(module), cause if isinstance(error, Error) else f"{type(error).__name__}: {cause}"
            )
            return module.forward
    except Warning as warning:  # The user has made warnings errors.
        return raising(warning)


def _named(module: fx.GraphModule) -> str:
    where = next(filter(None, map(position_of, module.graph.nodes)), None)
    return f"the graph at {where}" if where else "a graph"


def _compile(module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Inference | Function:
    if rebinds(module):
        announce(_named(module), "it gives a tensor other memory, as `x.data = y` does; use `x.copy_(y)`")
        # Dynamo's own graph can mistake which tensors share memory afterwards.
        internals.skip_frame_if_possible()
        return module.forward
    remove_idle_dropouts(module)
    weights = weights_among(module, inputs) if compiler.packs else {}
    if are_for_plain_inference(inputs) and (compiled := _traced_once(module, inputs, weights, compiler)):
        return compiled
    if writes_to_overlapping_memory(module):
        raise Error("it writes to tensors whose elements may overlap; write to a clone")
    if relies_on_written_strides(module):
        raise Error("it writes to an input that is not contiguous; write to a clone")

    def inference(functional: fx.GraphModule, examples: Sequence[Any]) -> Any:
        # AOTAutograd passes other inputs than Dynamo's if it has merged aliases or unwrapped subclasses.
        static = internals.TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
        is_same = len(examples) == len(inputs) and all(map(is_plain, inputs)) and not share_memory(inputs)
        known = {position: weights[position] for position in static if is_same and position in weights}
        return _compile_functional(compiler, functional, examples, known)

    training = functools.partial(_compile_functional, compiler)
    with _without_gpu_libraries(inputs):
        compiled_with_autograd = internals.compile_with_autograd(
            module,
            inputs,
            fw_compiler=training,
            bw_compiler=training,
            inference_compiler=inference,
            keep_inference_input_mutations=True,
        )
    return functools.partial(run_or_fall_back, compiled_with_autograd, module)


@contextlib.contextmanager
def _without_gpu_libraries(inputs: Sequence[Any]) -> Iterator[None]:
    """On a GPU, tracing would choose the kernels of cuDNN and FlashAttention, whose ops only PyTorch has."""
    with contextlib.ExitStack() as stack:
        if any(getattr(each, "is_cuda", False) for each in inputs):
            stack.enter_context(internals.ignore_backend_decomps())
            if needs_grad(inputs):  # Otherwise attention is put back whole.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def _can_trace_once(module: fx.GraphModule) -> bool:
    for node in module.graph.nodes:
        example = node.meta.get("example_value")
        # A call that gives nothing may switch a mode such as autocast.
        is_switch = node.op.startswith("call") and example is None and node.target not in _NO_SWITCHES
        if is_switch or isinstance(example, torch.SymFloat) or depends_on_data(example):
            return False
    return True


def _traced_once(
    module: fx.GraphModule, inputs: Sequence[Any], weights: dict[int, torch.Tensor], compiler: Compiler
) -> Inference | None:
    """None if the graph turns out to need AOTAutograd."""
    examples = examples_of(module)
    fake_mode = next((each.fake_mode for each in examples if isinstance(each, internals.FakeTensor)), None)
    if fake_mode is None or not _can_trace_once(module):
        return None
    with (
        fake_mode,
        internals.enable_python_dispatcher(),
        internals.ignore_backend_decomps(),
        internals.preserve_node_meta(),
    ):
        traced = internals.make_fx(_Interpreter(module).run, pre_dispatch=True, _allow_non_fake_inputs=True)(
            *examples
        )
    graph = flattened(traced)
    try:
        if not all(map(_is_aten, graph.nodes)) or not mark_writes(graph):
            return None
    except CompileError:
        return None
    writes_inputs = any(node.op == "placeholder" for node in Aliases(graph).written)
    if writes_inputs and share_memory(inputs):
        return None
    with internals.unset_fake_temporarily():
        partition = Partition(traced, graph, weights, compiler)
        if partition.in_pytorch and any(map(is_write, graph.nodes)):
            return None  # Writes are followed only within one program.
        return Inference(partition.compiled(), module, is_whole=not partition.in_pytorch)


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # A trace does not see `.data`, which without gradients is `detach`.
        return super().call_function(
            torch.detach if target is internals.get_data_attribute else target, args, kwargs
        )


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
            mark_write(node)
        restore_attention(graph)
        with internals.unset_fake_temporarily():
            return Partition(module, graph, weights or {}, compiler).compiled().forward

    return internals.boxed(_or_in_pytorch(compile, module))
