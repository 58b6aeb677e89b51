"""Turns one call of an ATen op into devir ops, by its rule or through a decomposition."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.symbolic import sizes
from devir.dialect.types import TensorType
from devir.frontend.graph import decompositions
from devir.frontend.graph.symbols import SYMBOLIC, Symbols, settled
from devir.frontend.rules import registry
from devir.frontend.rules.data.indexing import DATA_DEPENDENT
from devir.frontend.rules.registry import RANDOM, Call, Unsupported
from devir.frontend.torch_internals import (
    FakeTensorMode,
    OpOverload,
    is_mutable,
    is_traceable_wrapper_subclass,
    pytree,
)
from devir.frontend.translate.numbers import Numbers
from devir.runtime import interrupts
from devir.runtime.dtypes import DType
from devir.runtime.interop.libraries import host_array

aten = torch.ops.aten

# What they assert has been settled by tracing.
_SETTLED = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
_READS = (aten.item.default, aten._local_scalar_dense.default)
# Like ops on operands of two shapes, these treat a size of 1 apart.
_SEE_ONES = (aten.expand, aten.expand_as, aten.broadcast_to, aten.squeeze)
_DEEPEST = 32


class Lacking(Unsupported):
    def __init__(self, op: Any) -> None:
        super().__init__("is not supported")
        self.op = op


class Translator:
    def __init__(self, builder: OpBuilder, symbols: Symbols, fake_mode: FakeTensorMode) -> None:
        self._builder, self._symbols, self._fake_mode = builder, symbols, fake_mode
        self.numbers = Numbers(builder, symbols)
        self._traces: dict[tuple[str, int], fx.GraphModule] = {}
        self._open: list[str] = []  # the calls that are being decomposed

    def type_of(self, example: torch.Tensor) -> TensorType:
        if example.is_complex():
            raise Unsupported("has complex numbers, which cannot be compiled; use pairs of real tensors")
        if example.layout is not torch.strided or example.is_nested:
            raise Unsupported("has a sparse or nested tensor, which cannot be compiled; make it dense")
        if is_traceable_wrapper_subclass(example):
            raise Unsupported(
                f"reads a {type(example).__name__} as a whole, which cannot be compiled; compile the "
                "module, not an export of it, with torchao's int8 or intx weights or else with quantize="
            )
        name = str(example.dtype).removeprefix("torch.")
        if name not in DType.__members__:
            raise Unsupported(f"has the dtype {name}; use one of {', '.join(DType.__members__)}")
        if not all(map(self._is_known, example.shape)):
            raise Unsupported(DATA_DEPENDENT)
        return TensorType(tuple(map(self._symbols.size, example.shape)), DType[name])

    def _is_known(self, number: Any) -> bool:
        return not isinstance(number, SYMBOLIC) or self._symbols.knows(number.node.expr)

    def translate(self, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
        """The node's value. A number stays PyTorch's until an op uses it."""
        interrupts.poll()
        op, example = node.target, node.meta.get("val")
        if isinstance(example, (*SYMBOLIC, int, float)):
            if _is_tensor_index(node):
                return value_of(node.all_input_nodes[0])
            if op in _READS and isinstance(example, SYMBOLIC):
                self.numbers.read(example, value_of(node.all_input_nodes[0]))
            elif not self._is_known(example) and not self.numbers.is_read(example):
                raise Unsupported(DATA_DEPENDENT)
            return example
        if op in _SETTLED:
            return None
        given: Any = node.args, node.kwargs
        args, kwargs = fx.map_arg(given, value_of)
        if op is operator.getitem:
            return args[0][args[1]]
        if op is aten._assert_scalar.default:
            if self.numbers.is_read(args[0]):
                self.numbers.require(args[0])
            elif isinstance(args[0], SYMBOLIC):
                self._symbols.assume(args[0].node.expr)
            return None
        if not isinstance(op, OpOverload) or is_mutable(op):
            raise Lacking(op)
        if not self._open and _reads_input_storage(node):
            raise Unsupported("depends on where an input lies in its storage; slice it, or clone it first")
        examples = fx.map_arg(given, lambda each: each.meta.get("val"))
        if op.overloadpacket in _SEE_ONES or _has_two_shapes(examples[0]):
            args = tuple(map(_stretchable, args, examples[0]))
        results = pytree.tree_map_only(torch.Tensor, self.type_of, example)
        self._check_read_numbers(op, args, kwargs)
        value = NotImplemented
        if rule := registry.find(op):
            operands = pytree.tree_map_only(SYMBOLIC, self.numbers.operand, registry.bound(op, args, kwargs))
            call = Call(self._builder, results, registry.bound(op, *examples), self._symbols.require)
            value = rule(call, *operands)
        if value is NotImplemented:
            examples, values = pytree.tree_map_only(torch.SymInt, settled, (examples, (args, kwargs)))
            value = self._decompose(op, examples, pytree.tree_leaves(values))
        _check(value, results)
        return value

    def _check_read_numbers(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """What was read from a tensor can be an operand, but no size or position."""
        for argument, given in registry.paired(op, args, kwargs):
            is_read = any(map(self.numbers.is_read, given if isinstance(given, list) else [given]))
            if is_read and str(argument.type) not in ("Tensor", "number", "Optional[number]"):
                raise Unsupported(
                    f"takes its '{argument.name}' from a tensor's value, which cannot be compiled; "
                    "index with a tensor, or mask with torch.where"
                )

    def _decompose(self, op: OpOverload, examples: Any, values: Sequence[Any]) -> Any:
        signature = decompositions.signature_of(op, examples)
        if signature in self._open or len(self._open) > _DEEPEST:
            raise Lacking(op)
        inputs = [value for value in values if isinstance(value, (Array, *SYMBOLIC))]
        failures: list[Unsupported] = []
        self._open.append(signature)
        try:
            for key in enumerate(decompositions.definitions(op)):
                try:
                    return self._run(self._trace(signature, *key, examples), inputs)
                except Unsupported as failure:
                    failures.append(failure)
        finally:
            self._open.pop()
        if failures and not (isinstance(failures[0], Lacking) and str(failures[0].op).startswith("prims.")):
            raise failures[0]
        raise Unsupported(RANDOM) if torch.Tag.nondeterministic_seeded in op.tags else Lacking(op)

    def _trace(self, signature: str, choice: int, definition: Any, examples: Any) -> fx.GraphModule:
        if (signature, choice) not in self._traces:
            free = self._symbols.free()
            self._traces[signature, choice] = decompositions.trace(definition, examples, self._fake_mode)
            if fixed := sorted(free - self._symbols.free()):
                raise Unsupported(f"is supported only for a fixed size of {fixed[0]}; make that size static")
        return self._traces[signature, choice]

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                constant = getattr(module, node.target)
                self.type_of(constant)
                values[node] = self._builder.constant(host_array(constant), "table")
            elif node.op == "call_function":
                values[node] = self.translate(node, values.__getitem__)
        return fx.map_arg(module.graph.output_node().args[0], values.__getitem__)


def _has_two_shapes(examples: Sequence[Any]) -> bool:
    shapes = [each.shape for each in examples if torch.is_tensor(each) and each.dim()]
    return len(shapes) > 1 and len(set(map(str, shapes))) > 1


def _stretchable(value: Any, example: Any) -> Any:
    """Only a size written as 1 broadcasts, and that of `x[:1]` is `min(1, n)` where `n` may be 0."""
    if isinstance(value, Array) and torch.is_tensor(example):
        for dim, size in enumerate(example.shape):
            if isinstance(size, int) and size == 1:
                value = value.narrow(dim, 0, 1)
    return value


def _is_tensor_index(node: fx.Node) -> bool:
    """Tracing turns `x[i]`, for a rank-0 tensor `i`, into a select at `i.item()`."""
    return (
        node.target in _READS
        and bool(node.users)
        and all(user.target is aten.select.int for user in node.users)
    )


def _reads_input_storage(node: fx.Node) -> bool:
    """Whether it is an `as_strided` from a stated place in an input's storage, which a program never sees."""
    if node.target not in (aten.as_strided.default, aten.as_strided_copy.default):
        return False
    x, _, _, offset = registry.bound(node.target, node.args, node.kwargs)
    while isinstance(x.target, OpOverload) and x.target.is_view:
        x = x.args[0]
    return offset is not None and x.op == "placeholder"


def _check(value: Any, expected: Any) -> None:
    """Compare a result with export's record of it. Sizes may be spelled differently, but not differ."""
    if isinstance(expected, tuple | list):
        for part, wanted in zip(value, expected, strict=True):
            _check(part, wanted)
    elif isinstance(expected, TensorType):
        agrees = value.dtype is expected.dtype and value.rank == expected.rank
        if not agrees or any(map(_differ, value.shape, expected.shape)):
            raise Unsupported(
                f"would give {value.type} where PyTorch gives {expected}; this is a bug in devir"
            )


def _differ(a: sizes.Size, b: sizes.Size) -> bool:
    # An integer argument has no example value.
    if a == b or any(leaf.interval[0] < 0 for leaf in sizes.leaves(a - b)):
        return False
    return sizes.example(a) != sizes.example(b)
