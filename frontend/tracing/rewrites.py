"""Calls that export cannot trace, or traces wrongly, in terms of calls that it can."""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
import torch.nn.functional as F

from devir.frontend.aliasing.views import DROPOUTS, is_idle, storages
from devir.frontend.graph.decompositions import fill_diagonal

Tensor: Any = torch.Tensor

# Each takes the arguments of the call that it replaces, and gives NotImplemented to leave that as it is.
REWRITES: dict[Any, Callable[..., Any]] = {}


def _rewrite(*functions: Any) -> Callable[[Any], Any]:
    def register(replacement: Any) -> Any:
        REWRITES.update(dict.fromkeys(functions, replacement))
        return replacement

    return register


@_rewrite(Tensor.pin_memory)
def _same(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x


@_rewrite(Tensor.data.__get__)
def _data(x: torch.Tensor) -> torch.Tensor:
    return x.detach()


@_rewrite(*(getattr(torch, name) for name in DROPOUTS), F.dropout1d, F.dropout2d, F.dropout3d)
@_rewrite(F.dropout, F.alpha_dropout, F.feature_alpha_dropout)
def _dropout(input: torch.Tensor, p: float, train: bool = True, training: bool = True, **_: Any) -> Any:
    """Export would trace an idle one as a copy."""
    return input if is_idle(p, train and training) else NotImplemented


@_rewrite(Tensor.new)
def _new(x: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """The legacy constructor takes sizes, a tensor to share memory with, or data."""
    if all(isinstance(each, int | torch.SymInt) for each in args):
        return x.new_empty(options.pop("size", args or (0,)), **options)
    if isinstance(args[0], torch.Size):
        return x.new_empty(args[0], **options)
    return args[0].detach() if torch.is_tensor(args[0]) else x.new_tensor(args[0], **options)


@_rewrite(Tensor.__deepcopy__)
def _deep_copy(x: torch.Tensor, memo: dict[Any, Any]) -> Any:
    """The copies of tensors that share memory would share theirs, which clones do not."""
    if storages(x) & memo.keys():
        return NotImplemented
    memo |= dict.fromkeys(storages(x))
    return x.clone()


@_rewrite(Tensor.fill_diagonal_)
def _fill_diagonal(x: torch.Tensor, fill_value: Any, wrap: bool = False) -> Any:
    """Export would fix a matrix's sizes."""
    return NotImplemented if wrap or x.dim() != 2 else fill_diagonal(x, fill_value)


@_rewrite(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(input: torch.Tensor, sections: Any = None, dim: int = 0, **_: Any) -> Any:
    """Export would fix the remainder of a dynamic size."""
    if type(sections) is not int or sections < 1 or not isinstance(size := input.size(dim), torch.SymInt):
        return NotImplemented
    return input.split([(size + later) // sections for later in reversed(range(sections))], dim)


@_rewrite(torch.lstm)
def _lstm(x: torch.Tensor, state: Any, *rest: Any) -> Any:
    """PyTorch 2.11 traces the new state with a dimension too many."""
    if torch.is_tensor(state):  # the sizes of a packed sequence
        return NotImplemented
    result, *new = torch.ops.aten.lstm.input(x, state, *rest)
    return result, *(each.squeeze(1) if each.dim() > 3 else each for each in new)


@_rewrite(Tensor.__setitem__)
def _set_item(x: torch.Tensor, key: Any, value: Any) -> Any:
    """Export can read at a rank-0 tensor, but would turn it into a Python number to write there."""
    if not _selects_by_tensor(key):
        return NotImplemented
    x[key][...] = value
    return None


@_rewrite(Tensor.__getitem__)
def _get_item(x: Any, key: Any) -> Any:
    """PyTorch 2.11 can select at a number that is read from a tensor, but not at the tensor."""
    if not _selects_by_tensor(key):
        return NotImplemented
    return x[tuple(torch.ops.aten.item(each) if torch.is_tensor(each) else each for each in _entries(key))]


def _selects_by_tensor(key: Any) -> bool:
    """Whether `x[key]` is a view, and one of its integers is a rank-0 tensor."""
    others = [
        each
        for each in _entries(key)
        if not isinstance(each, slice | None | EllipsisType) and type(each) is not int
    ]
    return bool(others) and all(map(_is_integer_tensor, others))


def _is_integer_tensor(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() == 0 and value.dtype in (torch.int32, torch.int64)


def _entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def clamps_dynamic_size(x: torch.Tensor, key: Any) -> bool:
    """Whether `x[key]` has no symbolic number, and cuts a dynamic dimension as `:8` does."""
    entries = [each for each in _entries(key) if each is not None]
    numbers = [end for each in entries for end in (_bounds(each) if isinstance(each, slice) else [each])]
    if not all(isinstance(number, int | None | EllipsisType) for number in numbers):
        return False
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = [slice(None)] * (x.dim() - len(entries) + (at < len(entries)))
    pairs = zip(entries, x.shape, strict=False)
    return any(
        isinstance(size, torch.SymInt) and isinstance(each, slice) and any(_bounds(each))
        for each, size in pairs
    )


def _bounds(cut: slice) -> tuple[Any, Any]:
    return cut.start, cut.stop
