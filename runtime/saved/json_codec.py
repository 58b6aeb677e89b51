"""Turns the runtime's dataclasses into JSON values and back, guided by their annotations.

A dataclass is an object with its class's name under "@". A field that a file lacks takes its default, so a
new field needs one and nothing else. A field with `compare=False` is not data, and is left out.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import reprlib
import types
import typing
from collections.abc import Callable
from typing import Any

from devir.runtime.call.pytree import Opaque
from devir.runtime.device import Device

_PLAIN = (type(None), bool, int, str)


class Mismatch(ValueError):
    """A JSON value is not what the annotations allow."""


def encode(value: Any, store: Callable[[bytes], Any], annotation: Any = None) -> Any:
    """`store` keeps bytes elsewhere, and returns a JSON value that finds them again."""
    if annotation is Any:
        return _encode_any(value)
    if isinstance(value, Device):
        return str(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float):
        return _encode_any(float(value))
    if isinstance(value, bytes):
        return {"bytes": store(value)}
    if dataclasses.is_dataclass(value):
        cls: Any = type(value)
        return {"@": cls.__name__} | {
            name: encode(getattr(value, name), store, hint) for name, hint in _fields(cls).items()
        }
    inner = Any if Any in typing.get_args(annotation) else None
    if isinstance(value, tuple | list):
        return [encode(item, store, inner) for item in value]
    if isinstance(value, dict):
        return {"dict": [[encode(key, store), encode(item, store, inner)] for key, item in value.items()]}
    return value


def _encode_any(value: Any) -> Any:
    """A constant of the user's, whose type no annotation tells."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, float):
        return {"float": value.hex()}
    if type(value) in (tuple, list):
        return {type(value).__name__: [_encode_any(item) for item in value]}
    return {"opaque": repr(value)}


def _decode_any(data: Any) -> Any:
    match data:
        case {"float": str(text)}:
            return float.fromhex(text)
        case {"tuple": list(items)}:
            return tuple(map(_decode_any, items))
        case {"list": list(items)}:
            return list(map(_decode_any, items))
        case {"opaque": str(text)}:
            return Opaque(text)
    if type(data) not in _PLAIN:
        raise Mismatch(f"{reprlib.repr(data)} is not a constant")
    return data


@functools.cache
def _fields(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.compare}


@functools.cache
def _choices(annotation: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """The dataclasses that an annotation allows, by name, and the other types."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else (annotation,)
    records: dict[str, Any] = {
        each.__name__: each
        for each in choices
        if hasattr(each, "__dataclass_fields__") and each is not Device
    }
    return records, tuple(each for each in choices if each not in records.values())


@dataclasses.dataclass(frozen=True)
class Decoder:
    fetch: Callable[[Any], bytes]  # undoes `store`
    device: Callable[[str], Device] = Device.of

    def decode(self, data: Any, annotation: Any) -> Any:
        if type(data) is annotation:
            return data
        if annotation is Any:
            return _decode_any(data)
        records, others = _choices(annotation)
        if isinstance(data, dict) and "@" in data:
            if data["@"] not in records:
                raise Mismatch(f"it has a '{data['@']}' that this release does not know")
            return self._record(data, records[data["@"]])
        for choice in others:
            origin, inner = typing.get_origin(choice), typing.get_args(choice)
            match data:
                case list() if origin in (tuple, list, frozenset):
                    hints = inner if origin is tuple and ... not in inner else inner[:1] * len(data)
                    if len(hints) == len(data):
                        return origin(map(self.decode, data, hints))
                case {"dict": list(pairs)} if origin is dict:
                    return dict(self.decode(pair, types.GenericAlias(tuple, inner)) for pair in pairs)
                case {"bytes": where} if choice is bytes:
                    return self.fetch(where)
                case {"float": _} | int() if choice is float and int not in others:
                    return float(_decode_any(data))
                case {"float": _} if choice is float:
                    return _decode_any(data)
                case str() if choice is Device:
                    return self.device(data)
                case str() if isinstance(choice, enum.EnumType) and data in choice.__members__:
                    return choice.__members__[data]
            is_stated = origin is typing.Literal and data in inner
            if is_stated or type(data) is choice or (choice is int and type(data) is bool):
                return data
        raise Mismatch(f"{reprlib.repr(data)} is not of the type {annotation}")

    def _record(self, data: dict[str, Any], cls: Any) -> Any:
        hints = _fields(cls)
        if unknown := data.keys() - hints.keys() - {"@"}:
            raise Mismatch(f"its {cls.__name__} has a field '{min(unknown)}' that this release does not know")
        fields = {name: self.decode(item, hints[name]) for name, item in data.items() if name != "@"}
        try:
            return cls(**fields)
        except TypeError as error:
            raise Mismatch(str(error)) from None
