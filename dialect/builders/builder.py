"""Builds a module by writing array code."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import devir.dialect
from devir.dialect.builders.array import Array, Operand
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.constants import convert
from devir.dialect.diagnostics import Invalid, Position, make_location
from devir.dialect.function.signature import make_symbol, sync_type
from devir.dialect.graph import Graph
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.dialect.symbolic.sizes import Expr, Size
from devir.dialect.types import ScalarType, TensorType, check_limits, to_mlir
from devir.runtime.device import Device
from devir.runtime.dtypes import DType

_OWN_FILES = (os.path.dirname(devir.dialect.__file__) + os.sep, contextlib.__file__)


def _caller() -> Position:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    line, _, column, _ = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return Position(frame.f_code.co_filename, line or frame.f_lineno, (column or 0) + 1)


class ModuleBuilder(OpBuilder):
    """A builder that makes a function, argument by argument, in `module` or a new one."""

    def __init__(
        self, name: str = "main", position: Position | None = None, module: Module | None = None
    ) -> None:
        self.module = module or Module.empty()
        with self.module.editing(), make_location(position), ir.InsertionPoint(self.module.mlir.body):
            function = func.FuncOp(name, ([], []))
            with ir.InsertionPoint(function.add_entry_block()):
                func.ReturnOp([])
            super().__init__(Graph(function), self.module.weights)

    @contextlib.contextmanager
    def inserting(self) -> Iterator[None]:
        with self.module.mlir.context, super().inserting():
            yield

    def argument(self, name: str, tensor: TensorType) -> Array:
        signature = self.graph.signature
        if name in signature.names:
            raise self.error(f"there is already an input named {name!r}; choose another name")
        try:
            check_limits(tensor.shape, tensor.dtype)
        except Invalid as error:
            raise self.error(str(error)) from None
        with self.inserting():
            value = self.graph.block.add_argument(to_mlir(tensor), ir.Location.current)
        signature.names.append(name)
        signature.types.append(tensor)
        self.graph.declare(value, name, tensor)
        return self.wrap(value)

    def returning(self, results: Sequence[Array]) -> Module:
        with self.inserting():
            terminator = func.ReturnOp([array.value for array in results]).operation
            self.position.erase()
            self.position = terminator
            sync_type(self.graph.function)
            self.graph.signature.write(self.graph.function)
        return self.module


class _CallerBuilder(ModuleBuilder):
    @contextlib.contextmanager
    def inserting(self) -> Iterator[None]:
        with self.module.mlir.context:
            self.location = make_location(_caller())
        with super().inserting():
            yield


class Builder:
    """Builds a module of one function. Each op records the line that made it.

    >>> b = Builder()
    >>> x = b.input("x", ("batch", 4), device="cuda:0")
    >>> module = b.finish((x * 2 + 1).tanh().sum(1).to("cpu"))

    An op's device is open, for the compiler to choose, unless it is made inside `with b.on(device)`.
    """

    def __init__(self, name: str = "main") -> None:
        self._builder = _CallerBuilder(name, _caller())
        self._symbols: dict[str, Expr] = {}

    def size(self, name: str, min: int = 0, max: int | None = None, example: int | None = None) -> Expr:
        """Declare a symbolic size. A shape may also give just a name, for a size of any value."""
        if name in self._symbols:
            raise self._builder.error(
                f"size {name!r} is already in use; declare it once, before its first use"
            )
        try:
            self._symbols[name] = make_symbol(name, min, max, example).expr
        except Invalid as error:
            raise self._builder.error(str(error)) from None
        return self._symbols[name]

    def input(
        self, name: str, shape: Sequence[Size | str], dtype: Any = "float32", device: Any = None
    ) -> Array:
        tensor = TensorType(
            self._shape(shape), DType.of(dtype), None if device is None else Device.of(device)
        )
        return self._builder.argument(name, tensor)

    def scalar_input(self, name: str, kind: type = float) -> Array:
        """An argument that takes a Python bool, int or float."""
        if kind not in (bool, int, float):
            raise self._builder.error(f"a scalar input is a bool, an int or a float, not {kind!r}")
        return self._builder.argument(name, ScalarType((), DType.of(kind)))

    def constant(self, value: Any, dtype: Any = None, device: Any = None, name: str | None = None) -> Array:
        """A copy of `value`. A large one with a name is kept outside the IR. Python floats become float32."""
        data = np.array(value)
        if dtype is None and data.dtype == float and not isinstance(value, np.ndarray | np.generic):
            dtype = DType.float32
        with self.on(device or self._builder.device):
            return self._builder.constant(convert(data, DType.of(dtype or data.dtype)), name)

    def full(self, shape: Sequence[Size | str], value: Operand, dtype: Any = None) -> Array:
        return self._builder.full(self._shape(shape), value, dtype)

    def arange(self, length: Size | str, dtype: Any = "int64") -> Array:
        return self._builder.iota(self._shape([length]), 0, dtype)

    def where(self, condition: Array, a: Operand, b: Operand) -> Array:
        return self._builder.where(condition, a, b)

    def concat(self, values: Sequence[Array], dim: int = 0) -> Array:
        return self._builder.concat(values, dim)

    def on(self, device: Any) -> contextlib.AbstractContextManager[None]:
        """Put the ops that are made inside the block on `device`."""
        return self._builder.on(device)

    def finish(self, *results: Array) -> Module:
        """The module that returns `results`, for `devir.compile` or `print`."""
        if not all(isinstance(array, Array) and array.builder is self._builder for array in results):
            raise self._builder.error(
                "each result must be a value of this builder, given as its own argument"
            )
        return self._builder.returning(results).clone()

    def _shape(self, shape: Sequence[Size | str]) -> tuple[Size, ...]:
        resolved: list[Size] = []
        for size in shape:
            if isinstance(size, str):
                size = self._symbols[size] if size in self._symbols else self.size(size)
            elif isinstance(size, int | np.integer) and size >= 0:
                size = int(size)
            elif not isinstance(size, Expr):
                raise self._builder.error(f"{size!r} is not a size; use a name or an integer from 0 up")
            resolved.append(size)
        return tuple(resolved)
