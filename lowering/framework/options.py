"""Makes passes from the text of a flag or of a pass pipeline, in mlir-opt's syntax."""

from __future__ import annotations

import dataclasses
import difflib
import enum
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from devir.dialect.registration import new_context
from devir.lowering.framework.manager import OUR_ANCHORS, Upstream, Verified
from devir.lowering.framework.passes import Pass, all_passes
from devir.runtime.errors import ArgumentError

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_BRACKETS = {"(": ")", "{": "}", "[": "]"}
_ELEMENT = re.compile(r"([\w.-]+)\s*(?:\((.*)\)|\{(.*)\})?", re.DOTALL)
_MAX_NESTING = 16


class UnknownPass(ArgumentError):
    """Neither devir nor MLIR has a pass of that name."""


def parse_flag(name: str, options: str = "") -> Pass:
    """The pass for `--name=options`. One of MLIR's that is restricted to an op is nested under that op."""
    try:
        return _make(name, options, ())
    except ArgumentError as error:
        if restricted := re.search(r"restricted to '([\w.]+)'", str(error)):
            return _make(name, options, (restricted[1],))
        raise


def parse_pipeline(text: str) -> list[Pass]:
    """The passes of `builtin.module(func.func(cse),assign-devices{objective=time})`, in order."""
    elements = _split(text, ",")
    whole = _ELEMENT.fullmatch(elements[0]) if len(elements) == 1 else None
    if whole and whole[1] in ("builtin.module", "any") and whole[2] is not None:
        text = whole[2]
    return list(_elements(text, ()))


def user_passes(value: Any) -> list[Pass]:
    """The passes for `passes=`: pipeline text, a pass, a class of passes, or a list of those."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [step for item in value for step in user_passes(item)]
    if isinstance(value, str):
        return [Verified(step) for step in parse_pipeline(value)]
    if isinstance(value, type) and issubclass(value, Pass):
        return [Verified(_configured(value, ""))]
    if isinstance(value, Pass):
        return [Verified(value)]
    raise ArgumentError(
        f"passes= cannot take {value!r}; give a list of devir.ext.Pass objects or classes, or of pass names"
    )


def pipeline_text(passes: Iterable[Pass]) -> str:
    """The inverse of `parse_pipeline`. Options that have their defaults are left out."""

    def element(step: Pass) -> str:
        if isinstance(step, Upstream):
            return step.nested_text
        settings = " ".join(
            f"{key}={_option_text(value)}"
            for key, field in options_of(type(step)).items()
            if (value := getattr(step, field.name)) != field.default
        )
        return f"{step.name}{{{settings}}}" if settings else step.name

    return f"builtin.module({','.join(map(element, passes))})"


def options_of(declaration: type[Pass]) -> dict[str, dataclasses.Field[Any]]:
    """The pass's fields, by their names on the command line."""
    if issubclass(declaration, Upstream):  # MLIR knows its options.
        return {}
    fields = dataclasses.fields(declaration)  # type: ignore[arg-type]
    return {field.name.replace("_", "-"): field for field in fields if field.init}


def shown_default(field: dataclasses.Field[Any]) -> str:
    """Empty if the field is unset by default."""
    if field.default in (None, (), dataclasses.MISSING):
        return ""
    return _option_text(field.default)


def _option_text(value: Any) -> str:
    if isinstance(value, Mapping):
        value = tuple(f"{key}={item}" for key, item in value.items())
    if isinstance(value, tuple):
        return ",".join(map(_option_text, value))
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return f'"{text}"' if re.search(r"[\s,(){}\[\]]", text) else text


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean '{close}'?" for close in difflib.get_close_matches(name, list(known), 1))


def parse_bool(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[text.lower()]


def _elements(text: str, anchors: tuple[str, ...]) -> Iterator[Pass]:
    if len(anchors) > _MAX_NESTING:
        raise ArgumentError(f"the pass pipeline nests more than {_MAX_NESTING} deep")
    for element in _split(text, ","):
        if not (match := _ELEMENT.fullmatch(element)):
            raise ArgumentError(
                f"cannot read '{element}' in the pass pipeline; "
                "write pass, pass{option=value} or op.name(passes), with commas between them"
            )
        name, nested, options = match.groups()
        if nested is None:
            yield _make(name, options or "", anchors)
        else:
            yield from _elements(nested, (*anchors, name))


def _split(text: str, separators: str) -> list[str]:
    """The parts between separators that are outside quotes and brackets. Empty ones are left out."""
    parts, closers = [""], []
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.DOTALL):
        if token in _BRACKETS:
            closers.append(_BRACKETS[token])
        elif token in _BRACKETS.values() and (not closers or closers.pop() != token):
            raise ArgumentError(f"unbalanced '{token}' in '{text}'")
        if token in separators and not closers:
            parts.append("")
        else:
            parts[-1] += token
    if closers:
        raise ArgumentError(f"missing '{closers[-1]}' in '{text}'")
    return [part.strip() for part in parts if part.strip()]


def _make(name: str, options: str, anchors: tuple[str, ...]) -> Pass:
    declaration = all_passes().get(name, Upstream)
    if issubclass(declaration, Upstream):
        return _checked(declaration(f"{name}{{{options}}}" if options else name, anchors))
    if anchors not in OUR_ANCHORS:
        raise ArgumentError(
            f"pass '{name}' cannot be nested under '{anchors[-1]}'; put it in builtin.module or func.func"
        )
    return _configured(declaration, options)


def _configured(declaration: type[Pass], options: str) -> Pass:
    name = declaration.name
    fields, hints, values = options_of(declaration), typing.get_type_hints(declaration), {}
    for setting in _split(options, " \t\n"):
        key, equals, text = setting.partition("=")
        if key not in fields:
            raise ArgumentError(
                f"pass '{name}' has no option '{key}'; it takes {', '.join(fields) or 'none'}"
            )
        hint = hints[fields[key].name]
        try:
            values[fields[key].name] = _value("true" if hint is bool and not equals else text, hint)
        except ArgumentError as error:
            raise ArgumentError(f"option '{key}' of pass '{name}': {error}") from None
        except ValueError as error:
            raise ArgumentError(f"option '{key}' of pass '{name}' must be {error}, not '{text}'") from None
    for key, field in fields.items():
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise ArgumentError(f"pass '{name}' needs the option '{key}'")
    return declaration(**values)


def _checked(step: Upstream) -> Pass:
    name = step.name
    if re.search("[\ud800-\udfff]", step.nested_text):
        raise ArgumentError(f"cannot add pass {step.text!a}: it is not valid Unicode; type it again")
    try:
        with new_context():
            step.manager()
    except ValueError as error:
        if "does not refer to a registered pass" in str(error):
            raise UnknownPass(f"there is no pass '{name}'{suggestion(name, all_passes())}") from None
        raise ArgumentError(f"cannot add pass '{name}': {str(error).strip()}") from None
    return step


def _value(text: str, hint: Any) -> Any:
    """`text` as a value of the type `hint`. A ValueError says what was expected."""
    if text[:1] + text[-1:] in ('""', "''", "{}"):
        text = text[1:-1]
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _value(text, arguments[0])
    if origin is typing.Literal or isinstance(hint, enum.EnumType):
        choices = {str(choice): choice for choice in arguments or hint}
        if text not in choices:
            raise ValueError(" or ".join(choices))
        return choices[text]
    if origin is not None and len(arguments) == 2 and arguments[1] is not ...:  # a mapping: key=value,...
        pairs = (item.rpartition("=") for item in _split(text, ","))
        return {_value(key, arguments[0]): _value(value, arguments[1]) for key, _, value in pairs}
    if origin is not None:
        return tuple(_value(item, arguments[0]) for item in _split(text, ","))
    if hint in (int, float):
        try:
            return hint(text)
        except ValueError:
            raise ValueError("an integer" if hint is int else "a number") from None
    return parse_bool(text) if hint is bool else getattr(hint, "of", str)(text)
