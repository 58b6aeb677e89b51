"""What a function says of its arguments: their names, their symbolic sizes, and the range of each symbol.

    func.func @main(%x: tensor<?x?xf32> {devir.name = "x", devir.sizes = ["batch", "2*half"]}, ...)
        attributes {devir.symbols = {batch = {min = 1, max = 64, example = 8}}}

All three are optional. A symbol takes its value from the first dimension that is that symbol alone.
"""

from __future__ import annotations

import keyword
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from devir.dialect.definition.codec import check_readable, integer_attribute, read_integer
from devir.dialect.diagnostics import Invalid
from devir.dialect.function import state
from devir.dialect.mlir import func, ir
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.parse import parse_size
from devir.dialect.symbolic.sizes import Size, Symbol
from devir.dialect.types import TensorType, from_mlir, show_shape

_KIND_NAMES = {ir.DictAttr: "a dictionary", ir.ArrayAttr: "a list", ir.StringAttr: "a string"}


def make_symbol(name: str, low: int = 0, high: float | None = None, example: int | None = None) -> Symbol:
    high = math.inf if high is None else high
    if not name.isidentifier() or keyword.iskeyword(name):
        raise Invalid(f"{name!r} cannot name a size; use letters, digits and underscores")
    if not 0 <= low <= high:
        raise Invalid(f"size {name} needs 0 <= min <= max, but they are {low} and {high}")
    example = sizes.DEFAULT_EXAMPLE if example is None else example
    return Symbol(name, low, high, int(min(max(example, low), high)))


@dataclass
class Signature:
    names: list[str]
    types: list[TensorType]

    def origins(self) -> dict[Symbol, tuple[int, int]]:
        """The argument and dimension that give each symbol its value."""
        found: dict[Symbol, tuple[int, int]] = {}
        for position, tensor in enumerate(self.types):
            for dim, size in enumerate(tensor.shape):
                if isinstance(symbol := sizes.as_atom(size), Symbol):
                    found.setdefault(symbol, (position, dim))
        return found

    @staticmethod
    def read(function: func.FuncOp) -> Signature:
        ranges = _entry(function.attributes, "devir.symbols", ir.DictAttr)
        dictionaries = _argument_attributes(function)

        def symbol(name: str) -> Size:
            bounds = _entry(ranges, name, ir.DictAttr)
            given = {entry.name: read_integer(entry.attr) for entry in bounds or []}
            _check_keys(given, ("min", "max", "example"), f"size {name}")
            return make_symbol(name, given.get("min", 0), given.get("max"), given.get("example")).expr

        signature = Signature([], [])
        for position, (argument, attributes) in enumerate(zip(function.arguments, dictionaries, strict=True)):
            given = _entry(attributes, "devir.name", ir.StringAttr)
            signature.names.append(f"arg{position}" if given is None else given.value)
            stated = from_mlir(argument.type)
            texts = _size_texts(_entry(attributes, "devir.sizes", ir.ArrayAttr), stated, position)
            try:
                shape = [parse_size(text, symbol) for text in texts]
            except ValueError as error:
                raise Invalid(str(error)) from None
            pairs = list(zip(stated.shape, shape, strict=True))
            if any(isinstance(size, int) and size != named for size, named in pairs):
                raise Invalid(
                    f"devir.sizes of argument {position} is {show_shape(shape)}, but it is {stated}"
                )
            signature.types.append(stated.with_shape(shape) if shape else stated)  # a scalar stays one
        for name, times in Counter(signature.names).items():
            if times > 1:
                raise Invalid(f"{times} arguments have the name '{name}'; give each its own")
        used = {leaf for tensor in signature.types for size in tensor.shape for leaf in sizes.leaves(size)}
        for loose in sorted(used - set(signature.origins()), key=str):
            raise Invalid(f"size {loose} has no value; it must stand alone as some argument's dimension")
        return signature

    def write(self, function: func.FuncOp) -> None:
        old = list(function.attributes.get("arg_attrs") or [ir.DictAttr.get({})] * len(self.names))
        dictionaries = []
        for position, (name, tensor, argument) in enumerate(
            zip(self.names, self.types, function.arguments, strict=True)
        ):
            attributes = {entry.name: entry.attr for entry in old[position]} if position < len(old) else {}
            if name != f"arg{position}":
                attributes["devir.name"] = ir.StringAttr.get(name)
            if tensor.rank and not argument.type.has_static_shape:
                attributes["devir.sizes"] = ir.ArrayAttr.get(
                    [ir.StringAttr.get(str(size)) for size in tensor.shape]
                )
            dictionaries.append(ir.DictAttr.get(attributes))
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(dictionaries)
        ranges = {symbol.name: _bounds(symbol) for symbol in self.origins() if symbol != Symbol(symbol.name)}
        if ranges:
            function.attributes["devir.symbols"] = ir.DictAttr.get(ranges)
        elif "devir.symbols" in function.attributes:
            del function.attributes["devir.symbols"]

    @staticmethod
    def offer_names(function: func.FuncOp, names: Mapping[int, str]) -> None:
        """Give these names to the arguments at these positions, unless they have one or it is taken."""
        dictionaries = [
            {entry.name: entry.attr for entry in attributes} for attributes in _argument_attributes(function)
        ]
        taken = {attributes["devir.name"].value for attributes in dictionaries if "devir.name" in attributes}
        for position, name in names.items():
            if name not in taken:
                dictionaries[position].setdefault("devir.name", ir.StringAttr.get(name))
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(
            [ir.DictAttr.get(attributes) for attributes in dictionaries]
        )

    @staticmethod
    def check(function: func.FuncOp) -> None:
        """Checks what the function says in devir's terms, and leaves one that says nothing alone."""
        # Ops check the types that they touch; this covers those that only the signature has.
        for mlir_type in (*function.type.inputs, *function.type.results):
            if isinstance(mlir_type, ir.RankedTensorType) and re.match("#devir[.<]", str(mlir_type.encoding)):
                from_mlir(mlir_type)
        check_readable(function.attributes)
        stated = "devir.symbols" in function.attributes
        for attributes in _argument_attributes(function):
            ours = [entry.name for entry in attributes if entry.name.startswith("devir.")]
            _check_keys(ours, ("devir.name", "devir.sizes", state.STATE), "an argument")
            stated |= bool(ours)
        state.check(function)
        if stated:
            Signature.read(function)


def sync_type(function: func.FuncOp) -> None:
    """Make a function's type that of its arguments and of what it returns."""
    returned = function.entry_block.operations[-1].operands
    function.attributes["function_type"] = ir.TypeAttr.get(
        ir.FunctionType.get([value.type for value in function.arguments], [value.type for value in returned])
    )


def _argument_attributes(function: func.FuncOp) -> list[ir.DictAttr]:
    return list(function.attributes.get("arg_attrs") or [ir.DictAttr.get({})] * len(function.arguments))


def _check_keys(keys: Iterable[str], known: tuple[str, ...], owner: str) -> None:
    for key in keys:
        if key not in known:
            raise Invalid(f"{owner} has no attribute '{key}'; it takes {', '.join(known)}")


def _entry(container: ir.DictAttr | None, key: str, kind: type) -> ir.Attribute | None:
    if container is None or key not in container:
        return None
    if not isinstance(container[key], kind):
        raise Invalid(f"'{key}' must be {_KIND_NAMES[kind]}, but it is {container[key]}")
    return container[key]


def _size_texts(listed: ir.ArrayAttr | None, stated: TensorType, position: int) -> list[str]:
    if listed is None:
        return [
            str(size) if isinstance(size, int) else f"arg{position}_{dim}"
            for dim, size in enumerate(stated.shape)
        ]
    if len(listed) != stated.rank or not all(isinstance(item, ir.StringAttr) for item in listed):
        raise Invalid(
            f"devir.sizes of argument {position} needs a string for each of its {stated.rank} dimensions"
        )
    return [item.value for item in listed]


def _bounds(symbol: Symbol) -> ir.Attribute:
    bounds = {"min": symbol.low, "max": symbol.high, "example": symbol.example}
    return ir.DictAttr.get({key: integer_attribute(int(at)) for key, at in bounds.items() if at != math.inf})
