"""Between an op's declaration and its MLIR operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from devir.dialect.constants import from_attribute, to_attribute
from devir.dialect.definition.op import OPS, Constraints, Op, fields_of
from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import ir
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import DYNAMIC, ScalarType, TensorType, check_limits, from_mlir, to_mlir


@dataclass(frozen=True)
class Codec:
    syntax: str
    kind: Any
    write: Callable[[Any], ir.Attribute]
    read: Callable[[Any], Any]


def integer_attribute(value: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)


def read_integer(attribute: ir.Attribute) -> int:
    # The bindings keep only the low bits of a wider integer.
    if not isinstance(attribute, ir.IntegerAttr) or not 1 < getattr(attribute.type, "width", 64) <= 64:
        raise Invalid(f"needs an integer of at most 64 bits, but got {attribute}")
    return attribute.value


def _read_integers(attribute: ir.Attribute) -> tuple[int, ...]:
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if not all(isinstance(item, ir.IntegerAttr) for item in attribute):
        raise Invalid(f"needs a list of integers, but got {attribute}")
    return tuple(map(read_integer, attribute))


_INTEGER = Codec("an integer", ir.IntegerAttr, integer_attribute, read_integer)
CODECS = {
    "int": _INTEGER,
    "Size": _INTEGER,
    "bool": Codec("true or false", ir.BoolAttr, ir.BoolAttr.get, lambda attribute: attribute.value),
    "float": Codec("a float", ir.FloatAttr, ir.FloatAttr.get_f64, lambda attribute: attribute.value),
    "str": Codec(
        "a string",
        ir.StringAttr,
        ir.StringAttr.get,
        lambda attribute: attribute.value_bytes.decode(errors="replace"),
    ),
    "tuple[int, ...]": Codec(
        "a list of integers",
        (ir.DenseI64ArrayAttr, ir.ArrayAttr),
        lambda values: ir.ArrayAttr.get([integer_attribute(value) for value in values]),
        _read_integers,
    ),
    "Data": Codec("dense<...>", ir.Attribute, to_attribute, from_attribute),
}


def check_readable(attributes: ir.OpAttributeMap) -> None:
    """The bindings raise TypeError on meeting certain attributes, in a list or a dictionary as well."""
    pending = [attributes]
    try:
        while pending:
            container = pending.pop()
            if isinstance(container, ir.OpAttributeMap):
                pending += [container[name] for name in container]
            elif isinstance(container, ir.DictAttr):
                pending += [container[entry.name] for entry in container]  # `entry.attr` would abort
            elif isinstance(container, ir.ArrayAttr):
                pending += container
    except TypeError:
        raise Invalid("cannot take a location, or data of an unsupported type, as an attribute") from None
    except KeyError:
        raise Invalid("cannot have a NUL character in an attribute's name") from None


def read_attribute(operation: ir.Operation, name: str, kind: str) -> Any:
    codec = CODECS[kind]
    attribute = operation.attributes.get(name)
    if not isinstance(attribute, codec.kind):
        got = "it is missing" if attribute is None else f"it is {attribute}"
        raise Invalid(f"needs the attribute '{name}' to be {codec.syntax}, but {got}")
    return codec.read(attribute)


def encode(
    op: Op, inputs: Sequence[ir.Value], result: TensorType, index: Callable[[Size], ir.Value]
) -> ir.Value:
    """Create `op` at the current insertion point. `index` gives the value of a symbolic size."""
    operands, attributes = list(inputs), {}
    for field in fields_of(op):
        value = getattr(op, field.name)
        if field.name == "shape":
            operands += [index(size) for size in value if not isinstance(size, int)]
        elif field.type == "Size" and not isinstance(value, int):
            operands.append(index(value))
        elif field.name != "dtype":
            attributes[field.name] = CODECS[str(field.type)].write(value)
    return ir.Operation.create(op.full_name, [to_mlir(result)], operands, attributes).result


def decode(operation: ir.Operation, size_of: Callable[[ir.Value], Size]) -> tuple[Op, list[ir.Value]]:
    """The declaration and inputs of an operation that is in `OPS`. `size_of` reads an `index` operand."""
    declaration = OPS[operation.name]
    operands = list(operation.operands)
    fields: dict[str, Any] = {}

    def last_size(what: str) -> Size:
        if not operands or not isinstance(operands[-1].type, ir.IndexType):
            raise Invalid(f"needs {what}")
        return size_of(operands.pop())

    for field in reversed(fields_of(declaration)):
        if field.name == "dtype":
            fields["dtype"] = from_mlir(operation.result.type).dtype
        elif field.name == "shape":
            what = "an index operand for each ? in its result type"
            shape = reversed(operation.result.type.shape)
            fields["shape"] = tuple(last_size(what) if size == DYNAMIC else size for size in shape)[::-1]
        elif field.name in operation.attributes or field.type != "Size":
            if field.name in operation.attributes or not hasattr(declaration, field.name):
                fields[field.name] = read_attribute(operation, field.name, str(field.type))
        else:
            fields[field.name] = last_size(f"'{field.name}' as an integer attribute or as an index operand")
    return declaration(**fields), operands


def infer(op: Op, inputs: Sequence[TensorType], constraints: Constraints) -> TensorType:
    if not op.arity <= len(inputs) <= op.arity + op.optional_input:
        raise Invalid(f"takes {op.arity} input{'' if op.arity == 1 else 's'}, but has {len(inputs)}")
    if not op.takes_scalars and any(isinstance(tensor, ScalarType) for tensor in inputs):
        raise Invalid("takes tensors, but has a scalar input; make a tensor of it with devir.full")
    inferred = op.infer(constraints, *inputs)
    check_limits(inferred.shape, inferred.dtype)
    return inferred


def result_type(
    op: Op, inputs: Sequence[TensorType], stated: ir.Type, constraints: Constraints
) -> TensorType:
    """The type rule's answer, checked against the stated type and with its device."""
    inferred, declared = infer(op, inputs, constraints), from_mlir(stated)

    def mismatch() -> Invalid:
        return Invalid(f"has the result type {declared}, but its inputs give {inferred}")

    if declared.rank != inferred.rank:
        raise mismatch()
    if declared.dtype is not inferred.dtype and not op.admits(declared.dtype, inputs):
        raise mismatch()
    try:
        shape = [
            constraints.same(found, size, "the computed and the stated size")
            if isinstance(size, int)
            else found
            for found, size in zip(inferred.shape, declared.shape, strict=True)
        ]
    except Invalid:
        raise mismatch() from None
    return replace(declared, shape=tuple(shape))
