"""Registers the dialects with MLIR, and makes contexts that have them loaded."""

# No `from __future__ import annotations`: the bindings read the annotations of these classes.

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Optional

from devir.dialect import encoding, ops, structure
from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import ext, ir
from devir.dialect.op import OPS, Constraints, Op, fields_of
from devir.dialect.types import CONTEXT_CACHES, from_mlir, is_tensor, unknown_sizes

del ops  # imported for its declarations


class DevirDialect(ext.Dialect, name="devir"):  # type: ignore[call-arg]
    pass


class DeviceAttribute(DevirDialect.Attribute, name="device"):  # type: ignore[call-arg, name-defined]
    device: Any


class HostDialect(ext.Dialect, name="devir_host"):  # type: ignore[call-arg]
    pass


@dataclass(frozen=True)
class _Verifier:
    check: Callable[[ir.Operation], None]

    def __call__(self, operation: ir.Operation) -> bool:
        try:
            self.check(operation)
        except Invalid as error:
            operation.location.emit_error(f"'{operation.name}' op {error}")
            return False
        return True


def _verify_tensor_op(operation: ir.Operation) -> None:
    if not is_tensor(operation.result):
        raise Invalid(f"needs a ranked tensor as its result, not {operation.result.type}")
    op, inputs = encoding.decode(operation, lambda _: next(unknown_sizes()))
    known = [field.name for field in fields_of(op) if field.name not in ("dtype", "shape")]
    for name in operation.attributes:
        # A misspelt attribute would otherwise leave its default in force.
        if name not in known and "." not in name:
            raise Invalid(f"has no attribute '{name}'; it takes {', '.join(known) or 'none'}")
    encoding.result_type(
        op, [from_mlir(value.type) for value in inputs], operation.result.type, Constraints()
    )


def _register(name: str, check: Callable[[ir.Operation], None], form: structure.Form) -> None:
    """IRDL checks only the counts. It gives all operands of a variadic group one type, so each is a group."""
    dialect_name, op_name = name.split(".")
    dialect: Any = {"devir": DevirDialect, "devir_host": HostDialect}[dialect_name]
    annotations: dict[str, Any] = {"body": ext.Region} if form.regions else {}
    for prefix, kind, pattern in (
        ("in", ext.Operand[Any], form.operands),
        ("out", ext.Result[Any], form.results),
    ):
        counted = {"": kind, "?": Optional[kind], "*": Sequence[kind]}  # type: ignore[valid-type]  # noqa: UP045
        for position, (_, count) in enumerate(structure.groups(pattern)):
            annotations[f"{prefix}{position}"] = counted[count]
    namespace = {"__annotations__": annotations, "verify_invariants": staticmethod(_Verifier(check))}
    keywords = {"name": op_name, "traits": form.traits}
    types.new_class(op_name, (dialect.Operation,), keywords, lambda body: body.update(namespace))


def _tensor_form(op: type[Op]) -> structure.Form:
    sized = any(field.name == "shape" or field.type == "Size" for field in fields_of(op))
    operands = "t" * op.arity + ("t?" if op.optional_input else "n*" if sized else "")
    return structure.Form(op.__doc__ or "", operands, "t", traits=[ext.Pure])


for _name, _op in OPS.items():
    _register(_name, _verify_tensor_op, _tensor_form(_op))
for _name, _form in structure.FORMS.items():
    _register(_name, _form.verify, _form)


def new_context() -> ir.Context:
    """A context frees nothing until it dies, so each module gets its own."""
    for cache in CONTEXT_CACHES:
        cache.cache_clear()
    context = ir.Context(load_on_create_dialects=["arith", "func", "irdl"])
    # With threads, a nested pipeline over ops that have Python verifiers deadlocks.
    context.enable_multithreading(False)
    with context:
        DevirDialect.load()
        HostDialect.load()
    return context
