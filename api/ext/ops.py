"""The base classes of ops outside devir. They check a declaration, which devir's tests do for its own."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ClassVar

from devir.dialect.builders.array import Array, Operand
from devir.dialect.definition import op as definition
from devir.dialect.diagnostics import CompileError, Invalid
from devir.dialect.mlir import ir
from devir.dialect.ops.pointwise import base
from devir.dialect.registration import is_reserved
from devir.ext.element import Element
from devir.ext.replacement import with_shape_of
from devir.lowering.codegen.value import Value
from devir.runtime.errors import ArgumentError

_ATTRIBUTE_TYPES = ("bool", "int", "float", "str", "tuple[int, ...]")
_NAME = re.compile(r"([a-z][a-z0-9]*(?:_[a-z0-9]+)*)\.[a-z][a-z0-9]*(?:_[a-z0-9]+)*")


class _Extension(definition.Op):
    internal = True  # It is not in devir's own reference.
    _required: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, name: str | None = None) -> None:
        # devir reads annotations as text, whether or not the declaring module postpones them.
        cls.__annotations__ = {
            field: hint if isinstance(hint, str) else inspect.formatannotation(hint)
            for field, hint in inspect.get_annotations(cls).items()
        }
        if name is not None:
            cls._check(name)
        super().__init_subclass__(name)

    @classmethod
    def _check(cls, name: str) -> None:
        if not (match := _NAME.fullmatch(name)) or is_reserved(match[1]):
            raise ArgumentError(
                f"an op cannot be named '{name}'; write 'dialect.op' in lower case, in a dialect of your own"
            )
        if missing := [method for method in cls._required if not hasattr(cls, method)]:
            raise ArgumentError(f"the op '{name}' lacks the method {' and '.join(missing)}; define it")
        hints = {field.name: field.type for field in definition.fields_of(cls)} | cls.__annotations__
        for field, hint in hints.items():
            if "ClassVar" in str(hint):
                continue
            if field in ("shape", "dtype", "name") or hasattr(Pointwise, field):
                raise ArgumentError(f"the op '{name}' cannot have an attribute '{field}'; rename it")
            if hint not in _ATTRIBUTE_TYPES:
                raise ArgumentError(
                    f"the attribute '{field}' of '{name}' has the type {hint}; "
                    f"use one of {', '.join(_ATTRIBUTE_TYPES)}"
                )

    def _first_array(self, inputs: tuple[Any, ...]) -> Array:
        first = next((value for value in inputs if isinstance(value, Array)), None)
        if first is None or len(inputs) != self.arity:
            raise ArgumentError(
                f"'{self.full_name}' takes {self.arity} values, at least one of them a devir.Array"
            )
        if not first.value.context.is_registered_operation(self.full_name):
            raise first.builder.error(f"'{self.full_name}' is newer than this module; declare the op first")
        return first


class Pointwise(_Extension, base.Pointwise):
    """An op on each element of inputs that broadcast. It fuses with its neighbours on every device type.

    `formula` is its meaning on NumPy arrays, and `element` its code inside a kernel.
    """

    _required = ("formula", "element")

    def __call__(self, *inputs: Operand) -> Array:
        """Add the op to the IR that `inputs` belong to."""
        return self._first_array(inputs).builder.pointwise(self, *inputs)

    def compute(self, at: definition.Point, *inputs: Value) -> Value:
        try:
            result = self.element(*(Element(value.cast(at.dtype.compute)) for value in inputs))
        except Invalid as error:
            raise CompileError.at(
                ir.Location.current, f"the element code of '{self.full_name}' {error}"
            ) from None
        return result.value.cast(at.dtype)


class Composite(_Extension, definition.Composite):
    """An op that stays whole through placement, and is then replaced by what `decompose` gives.

    `infer` is its type rule, and `reference` its meaning on NumPy arrays.
    """

    _required = ("infer", "reference", "decompose")

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__(name)
        if "decompose" in vars(cls):
            cls.decompose = _checked(cls.decompose)

    def __call__(self, *inputs: Array) -> Array:
        """Add the op to the IR that `inputs` belong to."""
        builder = self._first_array(inputs).builder
        return builder.emit(self, *map(builder.scalar, inputs))


def _checked(decompose: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(decompose)
    def checked(op: Composite, *inputs: Array) -> Array:
        wanted = op.infer(definition.Constraints(), *(x.type for x in inputs))
        maker = f"the decomposition of '{op.full_name}'"
        return with_shape_of(wanted, decompose(op, *inputs), inputs[0].builder, maker)

    return checked
