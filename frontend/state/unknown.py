"""A stand-in for a Python value that differs from call to call, which shows what the model does with it."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from devir.dialect.diagnostics import CompileError, Position
from devir.frontend.origins import refusal
from devir.frontend.torch_internals import pytree


class Unknown:
    """Whatever is computed from it is unknown too. A branch on it goes where `decide` says.

    Any use that needs its value, such as an index or an operand of a tensor op, is refused. So is making
    text of it, in a frame for which `is_name` holds.
    """

    _path: str
    _is_name: Callable[[FrameType], bool]
    _decide: Callable[[str], bool] | None

    def __init__(
        self, path: str, is_name: Callable[[FrameType], bool], decide: Callable[[str], bool] | None = None
    ) -> None:
        vars(self).update(_path=path, _is_name=is_name, _decide=decide)

    def __bool__(self) -> bool:
        return self._decide(self._path) if self._decide else self._refuse()

    def __getattr__(self, name: str) -> Unknown:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __format__(self, _: str = "") -> str:
        return self._refuse() if self._is_name(sys._getframe(1)) else _Text(self)

    __repr__ = __format__

    def __index__(self) -> int:
        """For `"%d" % value`, as in `logging`, it is a number that no name of the model's would contain."""
        frame = sys._getframe(1)
        running = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti][-1]
        is_formatting = running.opname == "BINARY_OP" and running.argrepr == "%"
        return sys.maxsize if is_formatting and not self._is_name(frame) else self._refuse()

    def _same(self, *_: Any, **__: Any) -> Unknown:
        return self

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise UnknownUsed(self._path)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        return next(leaf for leaf in leaves if type(leaf) is Unknown)._refuse()


class _Text(str):
    """An unknown value as text. It may be shown, but not compared or looked up."""

    _unknown: Unknown

    def __new__(cls, unknown: Unknown) -> _Text:
        text = super().__new__(cls, f"<{unknown._path}>")
        text._unknown = unknown
        return text

    def __eq__(self, _: object) -> Any:
        return self._unknown

    __ne__ = __eq__

    def __hash__(self) -> int:
        return self._unknown._refuse()


def _passing_unknown(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if len(args) == 1 or builtin is isinstance else None
        first = first._unknown if type(first) is _Text else first
        return first if type(first) is Unknown else builtin(*args, **kwargs)

    return call


# Python's own would need the value, its type or its items.
BUILTINS = {
    each.__name__: _passing_unknown(each) for each in (len, int, float, sum, min, max, hash, isinstance)
}


class UnknownUsed(BaseException):
    """It is no `Exception`, which the model or PyTorch might catch."""

    def __init__(self, path: str) -> None:
        self.path = path


def changing_value(paths: Iterable[str], position: Position | None = None) -> CompileError:
    names = [f"'{path}'" for path in paths]
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
    return refusal(
        f"the model changes {listed}, and later calls depend on that, but a program can keep only tensors; "
        "pass the value as an argument, or keep it in a tensor, as in "
        "self.register_buffer(name, torch.tensor(0))",
        position,
    )


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    setattr(Unknown, f"__{_name}__", Unknown._same)
    setattr(Unknown, f"__r{_name}__", Unknown._same)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "round", "call", "next", "contains"):
    setattr(Unknown, f"__{_name}__", Unknown._same)
for _name in ("getitem", "setitem", "delitem", "setattr", "array_function"):
    setattr(Unknown, f"__{_name}__", Unknown._same)
for _name in ("len", "iter", "hash", "array"):
    setattr(Unknown, f"__{_name}__", Unknown._refuse)
