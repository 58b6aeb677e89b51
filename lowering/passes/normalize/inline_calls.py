"""Replaces calls by the bodies of the functions that they call."""

from __future__ import annotations

import graphlib
from collections.abc import Callable

from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module, is_private
from devir.dialect.traversal import nested_operations
from devir.lowering.framework.passes import Pass

MAX_OPERATIONS = 1_000_000


class InlineCalls(Pass, name="inline-calls"):
    """Replaces each `func.call` by the body of its callee, which is then erased if it is private.

    An inlined op keeps its own location, as called from the outermost call. Recursion, and a call to a
    function without a body, are errors.

    ```mlir
    func.func private @twice(%x: !t) -> !t { %0 = "devir.add"(%x, %x) ... }
    func.func @main(%y: !t) -> !t { %0 = call @twice(%y) ... }
    ```

    becomes

    ```mlir
    func.func @main(%y: !t) -> !t { %0 = "devir.add"(%y, %y) ... }
    ```
    """

    def run(self, module: Module) -> None:
        functions = {function.name.value: function for function in module.functions()}
        if not (called := _checked_callees(functions)):
            return
        # Other references, such as `func.constant`, keep a function alive.
        referred = {
            operation.attributes["value"].value
            for operation in nested_operations(module.mlir.operation)
            if operation.name == "func.constant"
        }
        spent = {name for name in called - referred - {"main"} if is_private(functions[name])}
        for name, function in functions.items():
            if name not in spent:
                for call in _calls(function):
                    _inline(call, functions, _calls)
        for name in spent:
            functions[name].erase()


def inline_where_possible(module: Module) -> None:
    """Leaves the calls that `InlineCalls` would refuse, and what is marked `no_inline`."""
    functions = {function.name.value: function for function in module.functions()}
    callees = {name: set(map(_callee, _calls(function))) for name, function in functions.items()}
    chosen = {
        name
        for name, function in functions.items()
        if len(function.body.blocks) == 1
        and "no_inline" not in function.attributes
        and not _is_recursive(name, callees)
    }

    def inlinable(caller: func.FuncOp) -> list[ir.Operation]:
        return [
            call for call in _calls(caller) if _callee(call) in chosen and "no_inline" not in call.attributes
        ]

    _check_growth(functions, {name: inlinable(function) for name, function in functions.items()})
    for function in functions.values():
        for call in inlinable(function):
            _inline(call, functions, inlinable)


def _is_recursive(name: str, callees: dict[str, set[str]]) -> bool:
    reached, pending = set(), list(callees[name])
    while pending:
        if (callee := pending.pop()) not in reached:
            reached.add(callee)
            pending += callees.get(callee, ())
    return name in reached


def _calls(function: func.FuncOp) -> list[ir.Operation]:
    return [operation for operation in nested_operations(function.operation) if operation.name == "func.call"]


def _callee(call: ir.Operation) -> str:
    return call.attributes["callee"].value


def _checked_callees(functions: dict[str, func.FuncOp]) -> set[str]:
    """The names of the functions that are called, once it is certain that inlining will succeed."""
    calls = {name: _calls(function) for name, function in functions.items()}
    for call in (call for made in calls.values() for call in made):
        if (name := _callee(call)) not in functions:
            raise CompileError.at(call.location, f"cannot inline @{name}, which has no body; define it here")
        if len(functions[name].body.blocks) != 1:
            raise CompileError.at(
                call.location, f"cannot inline @{name}, which has branches; use devir.where"
            )
    _check_growth(functions, calls)
    return {_callee(call) for made in calls.values() for call in made}


def _check_growth(functions: dict[str, func.FuncOp], calls: dict[str, list[ir.Operation]]) -> None:
    callees = {name: [_callee(call) for call in made] for name, made in calls.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        call = next(call for call in calls[cycle[0]] if _callee(call) == cycle[1])
        path = " -> ".join(f"@{name}" for name in cycle)
        raise CompileError.at(call.location, f"cannot inline the recursion {path}; unroll it") from None
    sizes: dict[str, int] = {}
    for name in order:
        inlined = sum(sizes[callee] for callee in callees[name])
        if inlined > MAX_OPERATIONS:
            message = f"inlining would add over {MAX_OPERATIONS:,} ops to @{name}; make fewer calls"
            raise CompileError.at(functions[name].location, message)
        sizes[name] = inlined + len(nested_operations(functions[name].operation))


def _inline(
    outermost: ir.Operation,
    functions: dict[str, func.FuncOp],
    calls_in: Callable[[func.FuncOp], list[ir.Operation]],
) -> None:
    site, pending = outermost.location, [outermost]
    while pending:
        call = pending.pop()
        copy = functions[_callee(call)].operation.clone(ip=False).opview
        for operation in nested_operations(copy.operation):
            operation.location = ir.Location.callsite(operation.location, [site])
        pending += calls_in(copy)
        for argument, operand in zip(copy.arguments, call.operands, strict=True):
            argument.replace_all_uses_with(operand)
        *body, terminator = copy.entry_block
        for operation in body:
            operation.move_before(call)
        for result, returned in zip(call.results, terminator.operands, strict=True):
            result.replace_all_uses_with(returned)
        copy.erase()
        call.erase()
