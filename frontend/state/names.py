"""Tells whether text that a model makes of a changing number could be one of its own names or keys.

Python joins the parts of `f"step{n}"` into a plain string, whose uses cannot be followed. Most such text is
only shown. It can steer the model if the model has a string to match it, such as the key "step50".
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from devir.frontend.origins import LIBRARY_FILES
from devir.frontend.state.snapshot import Snapshot
from devir.frontend.state.stores import ITEM

_FIELD = re.compile(r"\{[^{}]*\}|%(?:\(\w*\))?[-+ #\d.]*[a-z]")
_VALUE = r"-?\d++(?:\.\d++)?|True|False"
_SEQUENCES = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ParameterList)


def could_spell_name(model: Snapshot, frame: FrameType) -> bool:
    """Whether one of the model's strings consists of numbers and of other strings that `frame` has."""
    if frame.f_code.co_filename.startswith(LIBRARY_FILES):
        return False
    own, slots = set(_strings([frame.f_code])), model.slots.values()
    at_hand = [*frame.f_locals.values(), *(slot.value for slot in slots if slot.key in frame.f_code.co_names)]
    pieces = {piece for text in own.union(_strings(at_hand)) for piece in _FIELD.split(text) if piece}
    for name in own.union(_names(model)):
        if re.search(_VALUE, name):
            parts = [re.escape(piece) for piece in pieces if piece in name and piece != name]
            if re.fullmatch(f"(?:{'|'.join([_VALUE, *parts])})+", name):
                return True
    return False


def _names(model: Snapshot) -> Iterator[str]:
    """Its keys, attributes and strings. Nearly every model has "0" and "1", as positions or in its code."""
    for value in model.objects():
        if isinstance(value, dict | list | tuple | set | frozenset):
            yield from _strings(value)
    for value, store, key, parent in model.slots.values():
        owner = model.slots[parent].value if parent in model.slots else model.roots[0][1]
        is_attribute = store.label != ITEM and not isinstance(owner, _SEQUENCES)
        yield from _strings([value, key] if is_attribute else [value])
    constants = _strings(function.__code__ for function in model.functions())
    yield from (text for text in constants if not text.isdigit())


def _strings(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if type(value) is str:
            yield value
        elif type(value) in (CodeType, tuple, frozenset):
            yield from _strings(getattr(value, "co_consts", value))
