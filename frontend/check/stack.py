"""Reads the Python stack: which line is the user's, and what a PyTorch call is named."""

from __future__ import annotations

import enum
import functools
import itertools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch

from devir.frontend.check.report import short_path
from devir.frontend.packages import is_in_package

Function = TypeVar("Function", bound=Callable[..., Any])

_IGNORE = re.compile(r"#\s*devir:\s*ignore\b")
_boundaries: set[CodeType] = set()


class Line(NamedTuple):
    file: str
    number: int

    @staticmethod
    def of(frame: FrameType) -> Line:
        return Line(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.number}"


class Owner(enum.Enum):
    CHECKER = enum.auto()
    PLATFORM = enum.auto()  # Python and PyTorch
    LIBRARY = enum.auto()
    USER = enum.auto()


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith(os.path.dirname(__file__) + os.sep):
        return Owner.CHECKER
    if file.startswith((os.path.dirname(torch.__file__) + os.sep, "<frozen ", "<eval_with_key>")):
        return Owner.PLATFORM
    if is_in_package(file):
        return Owner.LIBRARY
    return Owner.PLATFORM if file.startswith(sysconfig.get_path("stdlib") + os.sep) else Owner.USER


def boundary(function: Function) -> Function:
    """Marks a function that starts the checked code. Its caller is blamed only if no other line can be."""
    _boundaries.add(function.__code__)
    return function


def frames() -> Iterator[FrameType]:
    """The stack, from the innermost frame outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def calling_frame() -> FrameType:
    """The innermost frame of the user or of a library. A thread may have neither, and gives its outermost."""
    frame = sys._getframe(1)
    while frame.f_back and owner_of(frame.f_code.co_filename) in (Owner.CHECKER, Owner.PLATFORM):
        frame = frame.f_back
    return frame


def users_frame() -> FrameType:
    """The user's innermost frame in the checked code, or else the calling frame."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code not in _boundaries:
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            return frame
        frame = frame.f_back
    return calling_frame()


def is_called_by_pytorch() -> bool:
    owners = (owner_of(frame.f_code.co_filename) for frame in frames())
    return next(owner for owner in owners if owner is not Owner.CHECKER) is Owner.PLATFORM


def is_silenced(frame: FrameType) -> bool:
    """Whether a line of the expression that the frame is running says `# devir: ignore`."""
    return _is_silenced(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


def forget_sources() -> None:
    """Files may have been edited since the last check."""
    linecache.checkcache()
    _is_silenced.cache_clear()


@functools.lru_cache(maxsize=4096)
def _is_silenced(code: CodeType, file: str, instruction: int) -> bool:
    first, last, _, _ = next(itertools.islice(code.co_positions(), instruction // 2, None))
    lines = range(first, last + 1) if first and last else ()
    return any(_IGNORE.search(linecache.getline(file, line)) for line in lines)


def call_name(func: Any) -> str:
    """A function as the user would write it."""
    if isinstance(func, str):
        return func
    name = getattr(func, "__name__", type(func).__name__)
    module = getattr(func, "__module__", None) or "torch"
    if name in ("__getitem__", "__setitem__"):
        return "indexing"
    if name == "__array__":
        return "conversion to NumPy"
    if getattr(func, "__qualname__", "").startswith("Tensor"):
        return f"Tensor.{name}"
    if module == "torch._C._nn":
        return f"torch.nn.functional.{name}"
    if module.startswith("torch._C._"):
        return "torch." + name.replace("_", ".", 1)  # linalg_solve, fft_rfft
    return f"{module.replace('torch.functional', 'torch').replace('._ops', '.ops')}.{name}"
