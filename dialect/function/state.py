"""How a function, which is pure, says that it changes an argument or keeps state between calls.

    func.func @main(%x: !t, %sum: !t {devir.state}) -> (!t {devir.writes = 1})

A result with `devir.writes` is not returned: it becomes the contents of the argument at that position. An
argument with `devir.state` is not passed: the program keeps it. It starts as zeros, or with
`devir.state = "key"` as that weight. Functions share the state to which they give the same `devir.name`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from devir.dialect.definition.codec import integer_attribute, read_integer
from devir.dialect.diagnostics import CompileError, Invalid
from devir.dialect.mlir import func, ir
from devir.dialect.types import from_mlir, is_tensor

STATE, WRITES = "devir.state", "devir.writes"


def states_of(function: func.FuncOp) -> dict[int, str | None]:
    """The positions of the arguments that are state, each with the key of its first value."""
    return {
        position: stated.value if isinstance(stated, ir.StringAttr) else None
        for position, stated in _entries(function, "arg_attrs", STATE).items()
    }


def state_names(function: func.FuncOp) -> dict[int, str]:
    """What the program calls the state at each position. One without a name is the function's own."""
    stated = _entries(function, "arg_attrs", "devir.name")
    return {
        at: stated[at].value if at in stated else f"{function.name.value}.arg{at}"
        for at in states_of(function)
    }


def writes_of(function: func.FuncOp) -> dict[int, int]:
    """From the position of a result to that of the argument that it is written to."""
    return {
        position: read_integer(stated) for position, stated in _entries(function, "res_attrs", WRITES).items()
    }


def declare(function: func.FuncOp, states: Mapping[int, str | None], writes: Mapping[int, int]) -> None:
    keys = {at: ir.UnitAttr.get() if key is None else ir.StringAttr.get(key) for at, key in states.items()}
    targets = {at: integer_attribute(target) for at, target in writes.items()}
    _set_entries(function, "arg_attrs", len(function.type.inputs), STATE, keys)
    _set_entries(function, "res_attrs", len(function.type.results), WRITES, targets)


def check(function: func.FuncOp) -> None:
    inputs, results = function.type.inputs, function.type.results
    states, writes = _entries(function, "arg_attrs", STATE), writes_of(function)
    for position, stated in states.items():
        if not isinstance(stated, ir.StringAttr | ir.UnitAttr):
            raise Invalid(f"{STATE} takes the key of a weight or nothing, but it is {stated}")
        if not is_tensor(function.arguments[position]) or not inputs[position].has_static_shape:
            raise Invalid(f"argument {position} is state, so it must be a tensor of a static shape")
        if position < len(inputs) - len(states):
            raise Invalid(f"argument {position} is state, so it must come after all that are not")
    for position, target in writes.items():
        if not 0 <= target < len(inputs) or not is_tensor(function.arguments[target]):
            raise Invalid(f"result {position} writes to argument {target}, but there is no such tensor")
        if not isinstance(results[position], ir.RankedTensorType):
            raise Invalid(f"result {position} writes to an argument, so it must be a tensor")
    if len(set(writes.values())) < len(writes):
        raise Invalid("two results write to one argument; keep one of them")


def check_shared(functions: Iterable[func.FuncOp]) -> None:
    """Functions that share state must agree on its type and its first value. A device may be left open."""
    firsts: dict[tuple[str, str], tuple[object, func.FuncOp]] = {}
    for function in functions:
        for position, name in state_names(function).items():
            stated, key = from_mlir(function.arguments[position].type), states_of(function)[position]
            facts = {"type": str(stated), "first value": "zeros" if key is None else f"the weight '{key}'"}
            if stated.device is not None and stated.device.index is not None:
                facts["device"] = str(stated.device)
            for what, value in facts.items():
                earlier, other = firsts.setdefault((name, what), (value, function))
                if earlier != value:
                    raise CompileError.at(
                        function.location,
                        f"the {what} of the state '{name}' is {value} here, but {earlier} in "
                        f"@{other.name.value}; make them agree, or give one of them another name",
                    )


def _entries(function: func.FuncOp, listing: str, key: str) -> dict[int, ir.Attribute]:
    return {
        at: stated[key] for at, stated in enumerate(function.attributes.get(listing) or ()) if key in stated
    }


def _set_entries(
    function: func.FuncOp, listing: str, count: int, key: str, new: Mapping[int, ir.Attribute]
) -> None:
    if new:
        old = function.attributes.get(listing) or [()] * count
        dictionaries = [{entry.name: entry.attr for entry in stated} for stated in old]
        for position, attribute in new.items():
            dictionaries[position][key] = attribute
        function.attributes[listing] = ir.ArrayAttr.get([ir.DictAttr.get(stated) for stated in dictionaries])
