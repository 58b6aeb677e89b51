"""Turns a flat graph of ATen ops into a module of the dialect."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from devir.dialect.builders.array import Array
from devir.dialect.builders.builder import ModuleBuilder
from devir.dialect.diagnostics import CompileError, Diagnostic, Position, make_location
from devir.dialect.function import state
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.ops.linear import ALLOWS_TF32
from devir.dialect.types import ScalarType
from devir.frontend.aliasing.aliases import Aliases
from devir.frontend.aliasing.writes import eager_target
from devir.frontend.graph import decompositions
from devir.frontend.graph.editing import fake_mode_of
from devir.frontend.graph.symbols import SYMBOLIC, Symbols, settled
from devir.frontend.origins import caller, module_path_of, position_of, refusal
from devir.frontend.rules import registry
from devir.frontend.rules.registry import Unsupported
from devir.frontend.torch_internals import (
    OpOverload,
    pytree,
)
from devir.frontend.translate.devices import copies_operands, placement_of
from devir.frontend.translate.translator import Lacking, Translator
from devir.runtime.call.pytree import LEAF, Tree
from devir.runtime.device import CPU, Device
from devir.runtime.dtypes import DType
from devir.runtime.interop.libraries import host_array


class ModelTensor(NamedTuple):
    """A parameter, buffer or other tensor that the model holds. It becomes a weight or state."""

    name: str
    tensor: torch.Tensor
    device: Device


@dataclass
class AtenGraph:
    """A flat graph of ATen ops. A placeholder that is neither an argument nor a weight is its example."""

    graph: fx.Graph
    arguments: Mapping[str, tuple[fx.Node, Device | None]]  # None is the example's device
    weights: Mapping[fx.Node, ModelTensor]
    ranges: Mapping[Any, Any] = field(default_factory=dict)  # of the symbolic sizes
    modules: Sequence[str] = ()
    path: Callable[[str], str] = str  # the user's name for a submodule
    has_origins: bool = False  # Devices are in the tracer's origins, and not in the examples.
    is_guarded: bool = False  # The caller checks what tracing has assumed of the sizes.
    state: Collection[fx.Node] = ()  # the weights that are state even if this graph does not write to them
    name: str = "main"
    tensors: Sequence[str] = ()  # the names of all the model's tensors, tied and unused ones too
    assumptions: Sequence[Any] = ()  # conditions on the sizes, besides those that tracing has on record


class Refusals(CompileError):
    """`reasons` has the nodes that cannot be compiled."""

    reasons: dict[fx.Node, str]


def import_graph(given: AtenGraph, open_devices: bool, module: Module | None = None) -> Module:
    """A module with the graph as a function: `module`, or else a new one."""
    return _Importer(given, open_devices, module).run()


class _Importer:
    def __init__(self, given: AtenGraph, open_devices: bool, module: Module | None) -> None:
        graph = given.graph
        self.given, self.graph, self.open_devices = given, graph, open_devices
        self.start = caller()
        self.builder = ModuleBuilder(given.name, self.start, module)
        fake_mode = fake_mode_of(graph)
        self.shape_env: Any = fake_mode.shape_env
        self.symbols = Symbols(self.builder, given.ranges, self.shape_env)
        self.translator = Translator(self.builder, self.symbols, fake_mode)
        self.values: dict[fx.Node, Any] = {}
        self.weights = given.weights
        self.devices = {node: weight.device for node, weight in self.weights.items()}  # as in eager
        self.arguments: dict[fx.Node, int] = {}  # with their positions
        self.problems: dict[Diagnostic, None] = {}
        self.failed: set[fx.Node] = set()
        self.reasons: dict[fx.Node, str] = {}
        self.aliases = Aliases(graph)

    def run(self) -> Module:
        with self.builder.module.editing():
            self._declare(self.given.arguments)
            states = self._declare_states()
            if not self.given.is_guarded:
                self._check_guards(0, None, self.given.assumptions)
            for node in self.graph.nodes:
                if node.op == "call_function":
                    self._import(node)
            outputs: Any = self.graph.output_node().args[0]
            if not self.problems:
                results = [self._result(node) for node in outputs if leaf_of(node) is LEAF]
                written = [node for node in self.aliases.written if node.op == "placeholder"]
                writes = {len(results) + at: self.arguments[node] for at, node in enumerate(written)}
                results += [self._new_value(node) for node in written]
                results = [self._checked(result) for result in results]
            if self.problems:
                error = Refusals(*self.problems)
                error.reasons = self.reasons
                raise error
            self._list_paths()
            module = self.builder.returning(results)
            state.declare(self.builder.graph.function, states, writes)
            if _allows_tf32():
                self.builder.graph.function.attributes[ALLOWS_TF32] = ir.UnitAttr.get()
            self.builder.finish()
        return module

    def _declare(self, arguments: Mapping[str, tuple[fx.Node, Device | None]]) -> None:
        examples = {name: node.meta["val"] for name, (node, _) in arguments.items()}
        try:
            shapes = self.symbols.declare({name: getattr(x, "shape", ()) for name, x in examples.items()})
            types = {name: self.translator.type_of(x) for name, x in examples.items() if torch.is_tensor(x)}
        except Unsupported as error:
            raise refusal(f"an input {error}") from None
        for name, (node, device) in arguments.items():
            self.arguments[node] = len(self.arguments)
            if name in types:
                self.devices[node] = device or Device.of(examples[name].device)
                stated = replace(types[name], shape=shapes[name], device=self.devices[node])
                self.values[node] = self.builder.argument(name, stated)
            else:
                self.values[node] = self.builder.argument(name, ScalarType((), DType.int64))
        self.symbols.check_arguments()
        for name, (node, _) in arguments.items():
            if name in types:
                # This changes only the spelling of a derived size whose root is not a dimension.
                self._go_to(self.start, "", self.devices[node])
                for dim, size in enumerate(types[name].shape):
                    self.values[node] = self.values[node].narrow(dim, 0, size)
            else:
                index = self.builder.create(
                    "arith.index_cast", [ir.IndexType.get()], [self.values[node].value]
                )
                self.symbols.bind(examples[name], name, self.builder.graph.size_of(index.result))
                self.values[node] = examples[name]

    def _declare_states(self) -> dict[int, str | None]:
        """Make an argument of each weight that is state."""
        states = {}
        for node, (name, tensor, _) in self.weights.items():
            write = self.aliases.written.get(node)
            if write is None and node not in self.given.state:
                continue
            position = position_of(write or next(iter(node.users)))
            try:
                stated = self.translator.type_of(tensor)
            except Unsupported as error:
                raise refusal(f"'{name}' {error}", position) from None
            data = host_array(tensor)
            self._go_to(position, name.rpartition(".")[0], self.devices[node])
            self.values[node] = self.builder.argument(
                f"self.{name}", replace(stated, device=self.builder.device)
            )
            is_zero = not np.ascontiguousarray(data).reshape(-1).view(np.uint8).any()
            self.arguments[node] = len(self.arguments)
            states[self.arguments[node]] = None if is_zero else self.builder.weights.add(name, data)
        return states

    def _check_guards(self, start: int, node: fx.Node | None, others: Sequence[Any] = ()) -> None:
        """What tracing assumed of the sizes. Assumptions about strides do not matter here."""
        with self._reporting(node):
            for condition in [*(guard.expr for guard in self.shape_env.guards[start:]), *others]:
                if self.symbols.knows(condition):
                    self.symbols.assume(condition)

    def _go_to(self, position: Position | None, path: str, device: Device, is_named: bool = False) -> None:
        self.builder.location = make_location(position, path)
        self.builder.device = device if is_named or not self.open_devices else None

    def _import(self, node: fx.Node) -> None:
        op: Any = node.target
        if not self.failed.isdisjoint(node.all_input_nodes):
            self.failed.add(node)
            computes = isinstance(op, OpOverload) and torch.is_tensor(node.meta.get("val"))
            if computes and not (registry.find(op) or decompositions.definitions(op)):
                self._report(node, Lacking(op))
            return
        operands = [each for each in node.all_input_nodes if each in self.devices]
        devices = [self.devices[each] for each in operands]
        device, is_named, is_move = placement_of(node, devices, self.given.has_origins)
        if not isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
            self.devices[node] = device
        guards = len(self.shape_env.guards)
        with self._reporting(node):
            values = {each: self._value(each, node) for each in node.all_input_nodes}
            self._go_to(position_of(node), self.given.path(module_path_of(node)), device, is_named)
            if self.builder.device and copies_operands(node):
                values.update(
                    {each: values[each].to(device) for each in operands[1:] if self.devices[each] != device}
                )
            if is_move:
                # The conversion runs first, and where the operand is.
                with self.builder.on(None if self.open_devices else devices[0]):
                    value = self.translator.translate(node, values.__getitem__)
                self.values[node] = value if self.builder.device in (None, value.device) else value.to(device)
            else:
                self.values[node] = self.translator.translate(node, values.__getitem__)
            if not self.problems:
                self.aliases.record(node, self.values[node], values.__getitem__)
        self._check_guards(guards, node)

    def _value(self, node: fx.Node, user: fx.Node | None) -> Any:
        """A weight is written before its first use, and has that use's line."""
        if node in self.weights and node not in self.values:
            name, tensor, _ = self.weights[node]
            self.translator.type_of(tensor)
            self._go_to(
                position_of(user) if user else self.start, name.rpartition(".")[0], self.devices[node]
            )
            self.values[node] = self.builder.constant(host_array(tensor), name)
        return self.aliases.read(node, self.values.get(node, node.meta.get("val")))

    def _new_value(self, written: fx.Node) -> Array:
        """What an input or a weight holds in the end."""
        self._go_to(position_of(self.aliases.written[written]) or self.start, "", self.devices[written])
        value = self._value(written, None)
        return value.to(self.devices[written]) if self.open_devices and written not in self.weights else value

    def _checked(self, result: Array) -> Array:
        return result if isinstance(result.type, ScalarType) else self.translator.numbers.checked(result)

    def _result(self, node: fx.Node) -> Array:
        with self._reporting(node):
            value = self._value(node, None)
            device = self.devices.get(node, CPU)
            self._go_to(position_of(node) or self.start, "", device)
            if isinstance(value, Array):
                return value.to(device) if self.open_devices else value
            if not isinstance(value, torch.SymInt) or self.translator.numbers.is_read(value):
                raise Unsupported("returns a Python number that is not a size; return it as a tensor")
            return self.builder.scalar(self.symbols.size(value))
        return self.builder.scalar(0)

    @contextlib.contextmanager
    def _reporting(self, node: fx.Node | None) -> Iterator[None]:
        """Keep a refusal for later, so that one error lists them all."""
        try:
            yield
        except Unsupported as error:
            if node is None:
                raise refusal(f"the model {error}") from error
            self._report(node, error)
            self._stand_in(node)
        except CompileError as error:
            if node is None:
                raise
            self.reasons[node] = error.diagnostics[0].message
            self.problems |= dict.fromkeys(error.diagnostics)
            self._stand_in(node)

    def _report(self, node: fx.Node, error: Unsupported) -> None:
        name = op_name(eager_target(node))
        needs = (
            f": it needs {op_name(error.op)}"
            if isinstance(error, Lacking) and error.op is not node.target
            else ""
        )
        self.reasons[node] = f"{name} {error}{needs}"
        self.problems[Diagnostic(position_of(node) or self.start, self.reasons[node])] = None

    def _stand_in(self, node: fx.Node) -> None:
        """Give a refused node a value of its type if it has one, so that the ops after it are still tried."""

        def zeros(example: torch.Tensor) -> Array:
            tensor = self.translator.type_of(example)
            return self.builder.full(tensor.shape, 0, tensor.dtype)

        example = node.meta.get("val")
        with contextlib.suppress(Unsupported):
            if not isinstance(example, SYMBOLIC):
                self.values[node] = pytree.tree_map_only(torch.Tensor, zeros, example)
                return
        self.failed.add(node)

    def _list_paths(self) -> None:
        """The paths that `device_map` may name."""
        listed = {"devir.modules": map(self.given.path, self.given.modules)}
        if self.open_devices:
            listed["devir.tensors"] = map(self.given.path, self.given.tensors)
        for key, paths in listed.items():
            names = [ir.StringAttr.get(path) for path in dict.fromkeys(paths) if path]
            self.builder.graph.function.attributes[key] = ir.ArrayAttr.get(names)


def _allows_tf32() -> bool:
    """By default PyTorch does for convolutions alone, which is not the user's choice."""
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision == backends.cudnn.conv.fp32_precision == "tf32"


def leaf_of(value: Any) -> Tree:
    """The tree of an input or output of the graph: a constant, unless it can differ between calls."""
    value = settled(value.meta.get("val") if isinstance(value, fx.Node) else value)
    return LEAF if isinstance(value, (torch.Tensor, *SYMBOLIC)) else Tree("constant", value=value)


def op_name(op: Any) -> str:
    if isinstance(op, OpOverload):
        return str(op).removesuffix(".default")
    return getattr(op, "__name__", str(op))
