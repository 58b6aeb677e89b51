"""Lets built-in functions that must give a plain number, such as `int`, give a stand-in for one."""

from __future__ import annotations

import contextlib
import dis
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import torch


def _conversion(plain: Callable[..., Any], symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        is_size = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
        return symbolic(args[0]) if is_size else plain(*args, **kwargs)

    return convert


_CONVERSIONS = {"int": _conversion(int, torch.sym_int), "float": _conversion(float, torch.sym_float)}


@contextlib.contextmanager
def converting_symbolically(functions: Collection[FunctionType]) -> Iterator[None]:
    """`int(0.7 * n)` and `math.sqrt(n)` are plain numbers, which fixes `n`. Here they stay symbols."""
    sqrt = math.sqrt
    try:
        math.sqrt = _conversion(sqrt, lambda number: number**0.5) if functions else sqrt
        with replacing_builtins(functions, _CONVERSIONS):
            yield
    finally:
        math.sqrt = sqrt


@contextlib.contextmanager
def replacing_builtins(
    functions: Collection[FunctionType], replacements: Mapping[str, Callable[..., Any]]
) -> Iterator[None]:
    """`functions` call these in place of the built-in ones with their names."""
    originals = {function: function.__code__ for function in functions}
    try:
        for function, code in originals.items():
            function.__globals__.update({f"<{name}>": each for name, each in replacements.items()})
            function.__code__ = _renamed(code, replacements.keys() - function.__globals__.keys())
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code
            for name in replacements:
                function.__globals__.pop(f"<{name}>", None)


def _renamed(code: CodeType, names: set[str]) -> CodeType:
    """The code with `<int>` for `int`, provided that it only calls that, and so cannot tell."""
    uses = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    called = names - {
        each.argval for each in uses if each.opname != "LOAD_GLOBAL" or "NULL" not in each.argrepr
    }
    return code.replace(
        co_names=tuple(f"<{name}>" if name in called else name for name in code.co_names),
        co_consts=tuple(
            _renamed(each, names) if isinstance(each, CodeType) else each for each in code.co_consts
        ),
    )
