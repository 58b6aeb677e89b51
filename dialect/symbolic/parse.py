"""Reads the size expressions of `devir.sizes`."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable

from devir.dialect.symbolic.sizes import FUNCTIONS, MAX_TERMS, Size, at_most, floordiv, is_manageable


def parse_size(text: str, lookup: Callable[[str], Size]) -> Size:
    """The inverse of `str`. Raises ValueError on any other text."""
    binary: dict[type, Callable[[Size, Size], Size]] = {
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Mult: operator.mul,
        ast.FloorDiv: _quotient,
    }

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(value)):
                return _bounded(int(value))
            case ast.Name(id=name):
                return lookup(name)
            case ast.UnaryOp(op=ast.USub()):
                return -read(node.operand)
            case ast.BinOp() if type(node.op) in binary:
                return _bounded(binary[type(node.op)](read(node.left), read(node.right)))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[left, right]):
                return FUNCTIONS[name](read(left), read(right))
        raise SyntaxError

    try:
        if re.search(r"\b\d+[^\W\d]|[.\\]", text):  # Python's parser would print a warning for these
            raise SyntaxError
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text!r} is not a size; use names, integers, +, -, *, //, min and max") from None


def _bounded(size: Size) -> Size:
    if not is_manageable(size):
        raise ValueError(
            f"a size is too large; it may have {MAX_TERMS} terms, little nesting and factors within int64"
        )
    return size


def _quotient(a: Size, b: Size) -> Size:
    if not isinstance(b, int) and not at_most(0, b):
        raise ValueError(f"a size is divided by {b}, which may be negative; give its names a min")
    return floordiv(a, b)
