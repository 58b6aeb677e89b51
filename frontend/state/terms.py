"""Value numbering of a running model: two tensors get the same term if they are computed in the same way."""

from __future__ import annotations

import enum
import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

import sympy
import torch

from devir.frontend.aliasing.views import storages
from devir.frontend.graph.symbols import SYMBOLIC
from devir.frontend.rules.registry import paired
from devir.frontend.state.sharing import is_dense_data
from devir.frontend.torch_internals import FakeTensor, TorchDispatchMode, pytree, untraced


class Dependence(enum.IntEnum):
    CONSTANT = 0
    THIS_CALL = 1  # on the call's inputs, or on the state
    EARLIER_CALL = 2


class Term(NamedTuple):
    dependence: Dependence
    number: int


STALE = Term(Dependence.EARLIER_CALL, -1)


class Terms(TorchDispatchMode):
    """A term belongs to a storage, so views need no rule, and a write gives the storage a new one."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Hashable, int] = {}
        self._terms: dict[Any, Term] = {}  # of storages, and of the symbols that item() and masks give

    def define(self, tensor: torch.Tensor, name: Hashable, dependence: Dependence) -> None:
        self._terms |= dict.fromkeys(storages(tensor), self._term(dependence, name))

    def end_call(self) -> None:
        self._terms = {place: STALE if term.dependence else term for place, term in self._terms.items()}

    def of(self, value: Any) -> Term:
        """The term of a tensor, a number, or a nest of them."""
        leaves, nesting = pytree.tree_flatten(value)
        terms = tuple(map(self._leaf, leaves))
        dependence = max((term.dependence for term in terms), default=Dependence.CONSTANT)
        return self._term(dependence, (str(nesting), terms))

    def builds_on_stale(self, tensor: torch.Tensor) -> bool:
        """Whether this call computed it from what an earlier call left."""
        term = self._stored(tensor)
        return term != STALE and term.dependence is Dependence.EARLIER_CALL

    def _stored(self, tensor: torch.Tensor) -> Term:
        return next((self._terms.get(storage, STALE) for storage in storages(tensor)), STALE)

    def _leaf(self, value: Any) -> Term:
        if isinstance(value, SYMBOLIC):
            terms = {each: self._terms.get(each, STALE) for each in value.node.expr.free_symbols}
            expr = value.node.expr.xreplace({each: sympy.Symbol(str(term)) for each, term in terms.items()})
            return self._term(max(terms.values(), default=STALE).dependence, expr)
        if not isinstance(value, torch.Tensor):
            return self._term(Dependence.CONSTANT, repr(value))
        if not isinstance(value, FakeTensor):  # a literal, or a tensor that a program cannot have
            with untraced():
                data = pickle.dumps(value.tolist()) if is_dense_data(value) else id(value)
                return self._term(Dependence.CONSTANT, (value.dtype, data))
        term = self._stored(value)
        numbers = *value.shape, *value.stride(), value.storage_offset()
        layout = tuple(self._leaf(each) if isinstance(each, SYMBOLIC) else each for each in numbers)
        return self._term(term.dependence, (term, value.dtype, layout))

    def _term(self, dependence: Dependence, key: Hashable) -> Term:
        return Term(dependence, self._numbers.setdefault(key, len(self._numbers)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        call = self.of((op, args, kwargs))
        result = op(*args, **kwargs)
        written = [given for argument, given in paired(op, args, kwargs) if argument.is_write]
        for at, leaf in enumerate(pytree.tree_leaves((result, written))):
            places = leaf.node.expr.free_symbols if isinstance(leaf, SYMBOLIC) else storages(leaf)
            for place in places if written else places - self._terms.keys():
                self._terms[place] = self._term(call.dependence, (call, at))
            for dim, size in enumerate(leaf.shape if isinstance(leaf, torch.Tensor) else ()):
                if isinstance(size, SYMBOLIC):
                    new = size.node.expr.free_symbols - self._terms.keys()
                    self._terms |= dict.fromkeys(new, self._term(call.dependence, (call, at, dim)))
        return result
