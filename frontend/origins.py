"""What is known of where a graph's node came from: its source line, its module and its device."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import traceback
from dataclasses import dataclass
from types import CodeType, FrameType

import torch
from torch import fx

import devir
from devir.dialect.diagnostics import CompileError, Diagnostic, Position
from devir.runtime.device import Device

LIBRARY_FILES = (
    *(os.path.dirname(str(package.__file__)) + os.sep for package in (torch, devir)),
    contextlib.__file__,
    "<eval_with_key>",  # code that torch.fx generates
)
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)


@dataclass(frozen=True)
class Origin:
    """Left by the tracer on each node that one PyTorch call made."""

    position: Position | None
    device: Device  # of the call's result
    is_named: bool = False  # The user wrote the device, rather than taking it from a tensor.
    is_move: bool = False
    is_autocast: bool = False  # The tracer has made the casts that CUDA autocast would.


def origin_of(node: fx.Node) -> Origin | None:
    return node.meta.get("custom", {}).get("devir")


def position_of(node: fx.Node) -> Position | None:
    """The user's innermost frame."""
    if origin := origin_of(node):
        return origin.position
    frames = [Position(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    own = [frame for frame in frames if not frame.file.startswith(LIBRARY_FILES)]
    return next(reversed(own or frames), None)


def module_path_of(node: fx.Node) -> str:
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", None))
    return path


def caller() -> Position:
    """The user's innermost frame on the stack."""
    frame = sys._getframe()
    while frame.f_back and not _is_users(frame):
        frame = frame.f_back
    return _position(frame.f_code, frame.f_lasti)


def library_calls() -> list[str]:
    """The names of the functions on the stack above the user's innermost frame."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame.f_code.co_name for frame in itertools.takewhile(lambda each: not _is_users(each), frames)]


def _is_users(frame: FrameType) -> bool:
    # Functions that PyTorch makes with `eval` belong to no module.
    file = frame.f_code.co_filename
    return not file.startswith(LIBRARY_FILES) and (file != "<string>" or "__name__" in frame.f_globals)


def _position(code: CodeType, instruction: int) -> Position:
    line, _, column, _ = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return Position(code.co_filename, line or code.co_firstlineno, (column or 0) + 1)


def raised_at(error: BaseException) -> Position:
    """The user's innermost frame in a traceback."""
    found, entry = caller(), error.__traceback__
    while entry:
        if _is_users(entry.tb_frame):
            found = _position(entry.tb_frame.f_code, entry.tb_lasti)
        entry = entry.tb_next
    return found


def refusal(message: str, position: Position | None = None) -> CompileError:
    return CompileError(Diagnostic(position or caller(), message))
