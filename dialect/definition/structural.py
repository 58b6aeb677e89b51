"""How an op is declared that has no type rule: one on sizes, one that holds other ops, or one of the host.

Such an op is a frozen dataclass. A field whose type is a key of `OPERANDS` is an operand, `Sequence` of that
is any number of them, and any other field is an attribute.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, dataclass_transform

from devir.dialect.definition.codec import CODECS, check_readable, read_attribute
from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import ir
from devir.dialect.types import ScalarType, from_mlir

Tensor: TypeAlias = ir.Value
Index: TypeAlias = ir.Value
Condition: TypeAlias = ir.Value
Float: TypeAlias = ir.Value
# Bytes on a device. The op reads the contents of the second kind, and writes those of the third.
Buffer: TypeAlias = ir.Value
Read: TypeAlias = ir.Value
Written: TypeAlias = ir.Value

OPERANDS = {"Tensor": "tensor", "Index": "index", "Condition": "i1", "Float": "f64"} | dict.fromkeys(
    ("Buffer", "Read", "Written"), "buffer"
)
STRUCTURAL_OPS: dict[str, type[StructuralOp]] = {}
_SEGMENTS = "operandSegmentSizes"


class OperandGroup(NamedTuple):
    name: str
    role: str  # a key of OPERANDS
    is_variadic: bool

    def __str__(self) -> str:
        return OPERANDS[self.role] + "..." * self.is_variadic


@dataclass_transform(frozen_default=True)
class StructuralOp:
    name: ClassVar[str]
    # The kind of each result, as `kind_of` gives it.
    result_kinds: ClassVar[tuple[str, ...]] = ()
    # Whether any number of results, of one type, may follow those. `check` then checks them.
    has_further_results: ClassVar[bool] = False
    traits: ClassVar[tuple[Any, ...]] = ()
    has_body: ClassVar[bool] = False
    # Made by lowering, and free to change between releases.
    internal: ClassVar[bool] = True

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        if name:
            cls.name = name
            STRUCTURAL_OPS[name] = cls

    @classmethod
    @functools.cache
    def operand_groups(cls) -> list[OperandGroup]:
        roles = (
            (field, str(field.type).removeprefix("Sequence[").removesuffix("]")) for field in _fields(cls)
        )
        return [
            OperandGroup(field.name, role, role != field.type) for field, role in roles if role in OPERANDS
        ]

    @classmethod
    @functools.cache
    def attribute_fields(cls) -> list[dataclasses.Field[Any]]:
        return [field for field in _fields(cls) if field.type in CODECS]

    @classmethod
    def of(cls, operation: ir.Operation) -> Self:
        """The fields of an operation of this class."""
        operands, fields = iter(operation.operands), {}
        for group, count in zip(cls.operand_groups(), cls._counts(operation), strict=True):
            fields[group.name] = (
                tuple(itertools.islice(operands, count)) if group.is_variadic else next(operands)
            )
        for field in cls.attribute_fields():
            if field.name in operation.attributes or field.default is dataclasses.MISSING:
                fields[field.name] = read_attribute(operation, field.name, str(field.type))
        return cls(**fields)

    @classmethod
    def _counts(cls, operation: ir.Operation) -> Sequence[int]:
        groups, total = cls.operand_groups(), len(operation.operands)
        counts = [total - len(groups) + 1 if group.is_variadic else 1 for group in groups]
        if sum(group.is_variadic for group in groups) > 1:
            stated = operation.attributes.get(_SEGMENTS)
            counts = list(stated) if isinstance(stated, ir.DenseI32ArrayAttr) else []
        if len(counts) != len(groups) or sum(counts) != total or min(counts, default=0) < 0:
            raise cls._wrong_operands()
        return counts

    @classmethod
    def _wrong_operands(cls) -> Invalid:
        groups = cls.operand_groups()
        counted = f", counted in {_SEGMENTS}" * (sum(group.is_variadic for group in groups) > 1)
        return Invalid(f"needs the operands ({', '.join(map(str, groups))}){counted}")

    def _grouped(self) -> Iterator[tuple[OperandGroup, Sequence[ir.Value]]]:
        for group in self.operand_groups():
            given = getattr(self, group.name)
            yield group, given if group.is_variadic else (given,)

    def operands(self, role: str | None = None) -> list[ir.Value]:
        """All, or those that are declared with `role`."""
        return [value for group, values in self._grouped() if role in (None, group.role) for value in values]

    def create(self, *result_types: ir.Type) -> ir.Operation:
        """Add it at the current insertion point."""
        attributes = {
            field.name: CODECS[str(field.type)].write(value)
            for field in self.attribute_fields()
            if (value := getattr(self, field.name)) is not field.default
        }
        if sum(group.is_variadic for group in self.operand_groups()) > 1:
            attributes[_SEGMENTS] = ir.DenseI32ArrayAttr.get([len(values) for _, values in self._grouped()])
        operation = ir.Operation.create(
            self.name, result_types, self.operands(), attributes, regions=int(self.has_body)
        )
        return operation.operation

    def set_operands(self, operation: ir.Operation) -> None:
        """Give these operands to an operation that has as many."""
        for position, value in enumerate(self.operands()):
            operation.operands[position] = value

    @classmethod
    def verify(cls, operation: ir.Operation) -> None:
        check_readable(operation.attributes)
        known = [field.name for field in cls.attribute_fields()]
        for name in operation.attributes:
            if name not in (*known, _SEGMENTS) and "." not in name and cls.internal:
                raise Invalid(f"has no attribute '{name}'; it takes {', '.join(known) or 'none'}")
        op = cls.of(operation)
        if any(
            kind_of(value.type) != OPERANDS[group.role] for group, values in op._grouped() for value in values
        ):
            raise cls._wrong_operands()
        if tuple(map(kind_of, operation.results.types))[: len(cls.result_kinds)] != op.results():
            raise Invalid(f"needs the results ({', '.join(op.results())})")
        op.check(operation)

    def results(self) -> tuple[str, ...]:
        return self.result_kinds

    def check(self, operation: ir.Operation) -> None:
        """Raise `Invalid` for what the kinds of the operands and the results do not rule out."""


def _fields(cls: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls)


def kind_of(mlir_type: ir.Type) -> str:
    if isinstance(from_mlir(mlir_type), ScalarType):
        return str(mlir_type)
    return "tensor" if isinstance(mlir_type, ir.RankedTensorType) else "buffer"


def structural_op(operation: ir.Operation) -> StructuralOp | None:
    declaration = STRUCTURAL_OPS.get(operation.name)
    return None if declaration is None else declaration.of(operation)
