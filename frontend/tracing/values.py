"""Lets the model's Python read the tensors that it holds, provided that they turn out not to be state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from devir.dialect.diagnostics import Position
from devir.frontend.graph.symbols import SYMBOLIC
from devir.frontend.origins import caller
from devir.frontend.torch_internals import FakeTensor, pytree, untraced, version_of

Tensor: Any = torch.Tensor

READS = {
    *(Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__),
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__),
}


class _Known(NamedTuple):
    value: torch.Tensor
    sources: tuple[torch.Tensor, ...]  # the model's tensors that it is computed from
    version: int = 0  # of the fake tensor when it had this value


class Values:
    """Those of real tensors, and of the single numbers that are computed from them alone.

    `read` has the model's tensors whose values are thereby fixed in the program.
    """

    def __init__(self, current: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._current = current
        # By the fake tensors that stand for them.
        self._held, self._computed = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.read: list[tuple[torch.Tensor, Position]] = []

    def hold(self, tensor: torch.Tensor, fake: torch.Tensor) -> None:
        self._held[fake] = _Known(tensor, (tensor,), version_of(fake))

    def answer(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """What one of `READS` gives, or NotImplemented if that is not known."""
        if (known := self._find(args[0])) is None:
            return NotImplemented
        self.read += [(source, caller()) for source in known.sources]
        with untraced():
            return func(known.value, *args[1:], **kwargs)

    def follow(self, func: Any, operands: Any, tensors: Sequence[torch.Tensor], result: Any) -> None:
        """Repeat a traced call on real values, if it makes a new number of known numbers."""
        if not tensors or not isinstance(result, FakeTensor) or any(result is each for each in tensors):
            return
        known = [each for each in map(self._find, tensors) if each and each.value.numel() == 1]
        if len(known) < len(tensors) or any(
            isinstance(each, SYMBOLIC) for each in pytree.tree_leaves(operands)
        ):
            return
        values = {id(tensor): each.value for tensor, each in zip(tensors, known, strict=True)}
        # A call that needs a GPU fails, and its value stays unknown.
        with untraced(), contextlib.suppress(RuntimeError, AssertionError):
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: values[id(x)].clone(), operands)
            if result.numel() == 1:
                sources = tuple(source for each in known for source in each.sources)
                self._computed[result] = _Known(func(*args, **kwargs), sources, version_of(result))

    def _find(self, tensor: torch.Tensor) -> _Known | None:
        """A module's own parameters and buffers are fake from the start, and a program reads them itself."""
        current = self._current(tensor)
        if not isinstance(current, FakeTensor):
            return _Known(current, (current,))
        known = (self._computed if isinstance(tensor, FakeTensor) else self._held).get(current)
        return known if known and known.version == version_of(current) else None
