"""Turns records into JSON values and back, guided by their annotations.

A record is an object with its tag under "@". A field that a file lacks takes its default, so a new field
needs one and nothing else. A field with `compare=False` is not data, and is left out.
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
from devir.runtime.plan.records import RECORDS, Located, without_folders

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
    if annotation == Located:
        return without_folders(value)
    if dataclasses.is_dataclass(value):
        cls: Any = type(value)
        fields = _fields(cls, annotated=True)
        return {"@": cls.tag} | {
            name: encode(getattr(value, name), store, hint) for name, hint in fields.items()
        }
    inner = next((hint for hint in typing.get_args(annotation) if hint in (Any, Located)), None)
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
def _fields(cls: Any, annotated: bool = False) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=annotated)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.compare}


@functools.cache
def _choices(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


@dataclasses.dataclass(frozen=True)
class Decoder:
    fetch: Callable[[Any], bytes]  # undoes `store`
    device: Callable[[str], Device] = Device.of

    def decode(self, data: Any, annotation: Any) -> Any:
        if type(data) is annotation:
            return data
        if annotation is Any:
            return _decode_any(data)
        choices = _choices(annotation)
        if isinstance(data, dict) and "@" in data:
            cls = RECORDS.get(data["@"])
            if cls is None or not any(choice in cls.__mro__ for choice in choices):
                raise Mismatch(f"it has a '{data['@']}' that this release does not know")
            return self._record(data, cls)
        for choice in choices:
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
                case {"float": _} | int() if choice is float and int not in choices:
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
            raise Mismatch(f"its {cls.tag} has a field '{min(unknown)}' that this release does not know")
        fields = {name: self.decode(item, hints[name]) for name, item in data.items() if name != "@"}
        try:
            return cls(**fields)
        except TypeError as error:
            raise Mismatch(str(error)) from None
