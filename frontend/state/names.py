"""Tells whether text that a model makes of a changing number could be one of its own names or keys.

Python joins the parts of `f"step{n}"` into a plain string, whose uses cannot be followed. Most such text is
only shown. It can steer the model if the model has a string to match it, such as the key "step50".
"""

from __future__ import annotations

import dis
import itertools
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from devir.frontend.origins import LIBRARY_FILES
from devir.frontend.state.snapshot import Snapshot

_FIELD = re.compile(r"\{[^{}]*\}|%(?:\(\w*\))?[-+ #\d.]*[a-z]")
_VALUE = r"-?\d++(?:\.\d++)?|True|False"
_CONTAINERS = (dict, list, tuple, set, frozenset, torch.nn.ModuleDict, torch.nn.ParameterDict)
_HAS_SPECIFICATION = 4
_LOOKUPS = {"getattr", "hasattr", "vars", "__dict__", "_modules", "_buffers", "_parameters"}


def could_spell_name(model: Snapshot, frame: FrameType) -> bool:
    """Whether one of the model's strings consists of numbers and of other strings that `frame` has."""
    if frame.f_code.co_filename.startswith(LIBRARY_FILES):
        return False
    own, slots = set(_strings([frame.f_code])), model.slots.values()
    at_hand = [*frame.f_locals.values(), *(slot.value for slot in slots if slot.key in frame.f_code.co_names)]
    pieces = {piece for text in own.union(_strings(at_hand)) for piece in _FIELD.split(text) if piece}
    for name in own.union(_names(model, frame.f_code)):
        if re.search(_VALUE, name):
            parts = [re.escape(piece) for piece in pieces if piece in name and piece != name]
            if re.fullmatch(f"(?:{'|'.join([_VALUE, *parts])})+", name):
                return True
    return False


def _names(model: Snapshot, running: CodeType) -> Iterator[str]:
    """Its keys and strings, and its attributes if it looks any up by name.

    Nearly every model has "0" and "1", in its code or as the names of layers.
    """
    for value in model.objects():
        if isinstance(value, _CONTAINERS):
            yield from _strings(value)
    yield from _strings(slot.value for slot in model.slots.values())
    codes = [function.__code__ for function in model.functions()]
    looks_up = any(_LOOKUPS.intersection(code.co_names) for code in [*codes, running])
    attributes = [slot.key for slot in model.slots.values()] if looks_up else []
    yield from (text for text in _strings([*codes, *attributes]) if not text.isdigit())


def _strings(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if type(value) is str:
            yield value
        elif type(value) in (tuple, frozenset):
            yield from _strings(value)
        elif type(value) is CodeType:
            yield from _strings(_constants(value))


def _constants(code: CodeType) -> Iterator[Any]:
    """Without format specifications, such as the "04" of `f"{n:04}"`."""
    instructions = list(dis.get_instructions(code))
    for each, following in itertools.pairwise([*instructions, instructions[0]]):
        name, flags = following.opname, following.arg or 0
        is_specification = name == "FORMAT_WITH_SPEC" or (
            name == "FORMAT_VALUE" and flags & _HAS_SPECIFICATION
        )
        if each.opcode in dis.hasconst and not is_specification:
            yield code.co_consts[each.arg or 0]
