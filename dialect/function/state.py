"""How a function, which is pure, says that it changes an argument or keeps state between calls.

    func.func @main(%x: !t, %sum: !t {devir.state}) -> (!t {devir.writes = 1})

A result with `devir.writes` is not returned: it becomes the contents of the argument at that position. An
argument with `devir.state` is not passed: the program keeps it. It starts as zeros, or with
`devir.state = "key"` as that weight.
"""

from __future__ import annotations

from collections.abc import Mapping

from devir.dialect.definition.codec import integer_attribute, read_integer
from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import func, ir
from devir.dialect.types import is_tensor

STATE, WRITES = "devir.state", "devir.writes"


def states_of(function: func.FuncOp) -> dict[int, str | None]:
    """The positions of the arguments that are state, each with the key of its first value."""
    return {
        position: note.value if isinstance(note, ir.StringAttr) else None
        for position, note in _noted(function, "arg_attrs", STATE).items()
    }


def writes_of(function: func.FuncOp) -> dict[int, int]:
    """From the position of a result to that of the argument that it is written to."""
    return {position: read_integer(note) for position, note in _noted(function, "res_attrs", WRITES).items()}


def declare(function: func.FuncOp, states: Mapping[int, str | None], writes: Mapping[int, int]) -> None:
    keys = {at: ir.UnitAttr.get() if key is None else ir.StringAttr.get(key) for at, key in states.items()}
    targets = {at: integer_attribute(target) for at, target in writes.items()}
    _note(function, "arg_attrs", len(function.type.inputs), STATE, keys)
    _note(function, "res_attrs", len(function.type.results), WRITES, targets)


def check(function: func.FuncOp) -> None:
    inputs, results = function.type.inputs, function.type.results
    states, writes = _noted(function, "arg_attrs", STATE), writes_of(function)
    for position, note in states.items():
        if not isinstance(note, ir.StringAttr | ir.UnitAttr):
            raise Invalid(f"{STATE} takes the key of a weight or nothing, but it is {note}")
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


def _noted(function: func.FuncOp, listing: str, key: str) -> dict[int, ir.Attribute]:
    return {at: note[key] for at, note in enumerate(function.attributes.get(listing) or ()) if key in note}


def _note(function: func.FuncOp, listing: str, count: int, key: str, new: Mapping[int, ir.Attribute]) -> None:
    if new:
        old = function.attributes.get(listing) or [()] * count
        notes = [{entry.name: entry.attr for entry in note} for note in old]
        for position, attribute in new.items():
            notes[position][key] = attribute
        function.attributes[listing] = ir.ArrayAttr.get([ir.DictAttr.get(note) for note in notes])
