"""The base classes of passes and rewrite patterns outside devir."""

from __future__ import annotations

from typing import Any

from devir.dialect import graph
from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.op import fields_of
from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.types import TensorType
from devir.ext.replacement import with_shape_of
from devir.lowering.framework import passes
from devir.lowering.framework.rewrite import inputs_of, rewrite_nodes
from devir.lowering.simplify.algebra import fill_value
from devir.runtime.errors import ArgumentError


class Pass(passes.Pass):
    """Changes the IR through MLIR's bindings, in `run(module)` or in `run_on(function, module)`.

    Its annotated fields are its options. With a `name`, it is also a flag of `devir-opt`.
    """

    name = "Pass"

    def __init_subclass__(cls, name: str | None = None) -> None:
        if (other := passes.all_passes().get(name or "")) and not issubclass(other, Pass):
            raise ArgumentError(f"devir has a pass named '{name}'; choose another name")
        super().__init_subclass__(name)
        cls.name = name or cls.__name__

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        raise ArgumentError(f"the pass '{self.name}' lacks the method run or run_on; define one")


class Node:
    """An op that a pattern is offered."""

    def __init__(self, builder: OpBuilder, node: graph.Node) -> None:
        self._builder, self._node = builder, node
        self.name: str = node.op.full_name
        self.attributes: dict[str, Any] = {
            field.name: getattr(node.op, field.name) for field in fields_of(node.op)
        }
        self.inputs: list[Array] = inputs_of(builder, node)
        self.type: TensorType = node.type

    def producer(self, position: int = 0) -> Node | None:
        """The op that makes an input. None for an argument, a scalar, or an op on another device."""
        source = self._builder.graph.node(self.inputs[position].value)
        return Node(self._builder, source) if source and source.type.device == self.type.device else None

    def constant(self, position: int) -> bool | int | float | None:
        """The number that an input is, or is filled with. None if that is not known."""
        value, builder = self.inputs[position].value, self._builder
        return builder.graph.constant(value) if builder.graph.is_scalar(value) else fill_value(builder, value)

    @property
    def has_one_use(self) -> bool:
        return len(list(self._node.result.uses)) == 1


class Pattern(Pass):
    """A pass that offers each op to `rewrite` once, in order, and then erases what has lost its uses."""

    def rewrite(self, node: Node) -> Array | None:
        """What replaces the op's result, or None to keep it."""
        raise ArgumentError(f"the pattern '{self.name}' lacks the method rewrite; define it")

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        rewrite_nodes(function, module, self._replacement)

    def _replacement(self, builder: OpBuilder, node: graph.Node) -> Array | None:
        if (new := self.rewrite(Node(builder, node))) is None:
            return None
        maker = f"the pattern '{self.name}'"
        new = with_shape_of(node.type, new, builder, maker)
        if new.dtype is not node.type.dtype:
            raise builder.error(f"{maker} gives {new.dtype} in place of {node.type.dtype}; cast it")
        new = new if node.type.device in (new.device, None) else new.to(node.type.device)
        builder.made.clear()  # Offering them again might never end.
        return new
