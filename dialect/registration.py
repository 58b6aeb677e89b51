"""Registers the dialects with MLIR, and makes contexts that have them loaded."""

# No `from __future__ import annotations`: the bindings read the annotations of these classes.

import os
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Optional

from devir.dialect import ops
from devir.dialect.definition import codec
from devir.dialect.definition.op import OPS, Constraints, Op, fields_of
from devir.dialect.definition.structural import STRUCTURAL_OPS, StructuralOp
from devir.dialect.diagnostics import Invalid
from devir.dialect.host import ops as host_ops
from devir.dialect.mlir import declare_dialect_module, ext, ir
from devir.dialect.ops import structure
from devir.dialect.types import CONTEXT_CACHES, context_cache, from_mlir, is_tensor, unknown_sizes

del ops, structure, host_ops  # imported for their declarations

_ONE: Any = ext.Operand[Any]
_OPTIONAL: Any = Optional[_ONE]  # noqa: UP045
_ANY_NUMBER: Any = Sequence[_ONE]


class DevirDialect(ext.Dialect, name="devir"):  # type: ignore[call-arg]
    pass


class DeviceAttribute(DevirDialect.Attribute, name="device"):  # type: ignore[call-arg, name-defined]
    device: Any


_DIALECTS: dict[str, Any] = {"devir": DevirDialect}
# The declaration that MLIR has for each name in `OPS`. A plugin may add or replace one at any time.
_REGISTERED: dict[str, type[Op]] = {}


def _dialect(name: str) -> Any:
    declare_dialect_module(name)
    if name not in _DIALECTS:
        _DIALECTS[name] = types.new_class(name, (ext.Dialect,), {"name": name})
    return _DIALECTS[name]


def is_reserved(dialect: str) -> bool:
    """Whether devir or MLIR has a dialect of this name."""
    try:
        return dialect in ("devir", "devir_host") or bool(ir.Context().get_dialect_descriptor(dialect))
    except ValueError:
        return False


@dataclass(frozen=True)
class _Verifier:
    check: Callable[[ir.Operation], None]

    def __call__(self, operation: ir.Operation) -> bool:
        try:
            self.check(operation)
        except Invalid as error:
            operation.location.emit_error(f"'{operation.name}' op {error}")
            return False
        except Exception as error:  # one that reached MLIR's C++ would end the process
            operation.location.emit_error(f"internal error in the verifier of '{operation.name}': {error!r}")
            return False
        return True


@context_cache
def _known_valid(context: ir.Context) -> set[tuple[Any, ...]]:
    return set()


def _verify_tensor_op(operation: ir.Operation) -> None:
    """Models repeat themselves, and passes leave most ops alone, so each distinct op is checked once."""
    results, attributes = operation.results.types, operation.attributes
    key = (operation.name, len(results), *results, *[operand.type for operand in operation.operands])
    if len(attributes):
        try:
            key += tuple(part for name in attributes for part in (name, attributes[name]))
        except (TypeError, KeyError):
            codec.check_readable(attributes)
            raise
    valid = _known_valid(operation.context)
    if key not in valid:
        _check_tensor_op(operation)
        valid.add(key)


def _check_tensor_op(operation: ir.Operation) -> None:
    codec.check_readable(operation.attributes)
    if len(operation.results) != 1:
        raise Invalid(f"has one result, not {len(operation.results)}")
    for operand in operation.operands:
        if isinstance(operand.type, ir.MemRefType):
            raise Invalid(f"takes tensors, but has the buffer {operand.type}")
    if not is_tensor(operation.result):
        raise Invalid(f"needs a ranked tensor as its result, not {operation.result.type}")
    op, inputs = codec.decode(operation, lambda _: next(unknown_sizes()))
    known = [field.name for field in fields_of(op) if field.name not in ("dtype", "shape")]
    for name in operation.attributes:
        # A misspelt attribute would otherwise leave its default in force.
        if name not in known and "." not in name:
            raise Invalid(f"has no attribute '{name}'; it takes {', '.join(known) or 'none'}")
    codec.result_type(op, [from_mlir(value.type) for value in inputs], operation.result.type, Constraints())


def _register(
    name: str,
    check: Callable[[ir.Operation], None],
    operands: Mapping[str, Any],
    results: int,
    traits: Sequence[Any],
    has_body: bool = False,
    has_further_results: bool = False,
) -> None:
    """IRDL checks only the counts. It gives all operands of a variadic group one type."""
    dialect_name, op_name = name.split(".")
    dialect = _dialect(dialect_name)
    dialect.operations[:] = [other for other in dialect.operations if name != other.OPERATION_NAME]
    annotations = ({"body": ext.Region} if has_body else {}) | dict(operands)
    annotations |= {f"out{position}": ext.Result[Any] for position in range(results)}
    if has_further_results:
        annotations["further"] = Sequence[ext.Result[Any]]
    namespace = {"__annotations__": annotations, "verify_invariants": staticmethod(_Verifier(check))}
    keywords = {"name": op_name, "traits": list(traits)}
    types.new_class(op_name, (dialect.Operation,), keywords, lambda body: body.update(namespace))


def _register_tensor_op(name: str, op: type[Op]) -> None:
    operands = {f"input{position}": _ONE for position in range(op.arity)}
    if op.optional_input:
        operands["optional_input"] = _OPTIONAL
    elif any(field.name == "shape" or field.type == "Size" for field in fields_of(op)):
        operands["sizes"] = _ANY_NUMBER
    _register(name, _verify_tensor_op, operands, 1, [ext.Pure])


def _register_structural_op(op: type[StructuralOp]) -> None:
    operands = {group.name: _ANY_NUMBER if group.is_variadic else _ONE for group in op.operand_groups()}
    _register(
        op.name, op.verify, operands, len(op.result_kinds), op.traits, op.has_body, op.has_further_results
    )


for _structural in STRUCTURAL_OPS.values():
    _register_structural_op(_structural)


# Held while a dialect is loaded, which goes through global state, and by `devir.compile` throughout.
COMPILER_LOCK = threading.RLock()
os.register_at_fork(after_in_child=COMPILER_LOCK._at_fork_reinit)  # type: ignore[attr-defined]


def new_context() -> ir.Context:
    """A context frees nothing until it dies, so each module gets its own."""
    for cache in CONTEXT_CACHES:
        cache.cache_clear()
    context = ir.Context(
        load_on_create_dialects=["arith", "func", "gpu", "irdl", "llvm", "math", "scf", "vector"]
    )
    # With threads, a nested pipeline over ops that have Python verifiers deadlocks.
    context.enable_multithreading(False)
    with COMPILER_LOCK, context:
        for name, op in list(OPS.items()):
            if _REGISTERED.get(name) is not op:
                _register_tensor_op(name, op)
                _REGISTERED[name] = op
        for dialect in _DIALECTS.values():
            dialect.load()
    return context
