"""Shows that what a model changes, beyond its state, has no effect on later calls; or else refuses it.

The model is called on fake tensors until nothing more changes, and each call must compute what the first did.
A value that keeps changing, such as a counter or a growing list, is replaced by an `Unknown`, and then both
sides of each branch on it are tried.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch

from devir.dialect.diagnostics import CompileError, Position
from devir.frontend.origins import caller, raised_at, refusal
from devir.frontend.state.changes import Changes
from devir.frontend.state.names import could_spell_name
from devir.frontend.state.sharing import identity, is_dense_data
from devir.frontend.state.snapshot import PLAIN, Snapshot
from devir.frontend.state.stores import users_attributes
from devir.frontend.state.terms import Dependence, Term, Terms
from devir.frontend.state.unknown import BUILTINS, Unknown, UnknownUsed, changing_value
from devir.frontend.torch_internals import as_in_export, pytree
from devir.frontend.tracing.conversions import replacing_builtins
from devir.frontend.tracing.entries import Entry, with_dicts
from devir.frontend.tracing.tracer import Tracer

_MOST_CALLS = 64  # of each entry
_MOST_BRANCHES = 10_000  # in one call, which a loop on an unknown value would never leave


def check_repetition(
    model: Snapshot,
    entries: Collection[Entry],
    changes: Collection[Changes],
    state: Collection[Any],
    tracer: Tracer,
) -> None:
    """`state` has the identities of the tensors that a program keeps."""
    if any(each.others for each in changes):
        with replacing_builtins(model.functions(), BUILTINS), model.again() as start, as_in_export():
            _Repetition(start, changes, state, tracer).check(list(entries))


class _Repetition:
    def __init__(
        self, model: Snapshot, changes: Collection[Changes], state: Collection[Any], tracer: Tracer
    ) -> None:
        self._model, self._now, self._tracer, self._terms = model, model, tracer, Terms()
        self._carried = {path: each.old for one in changes for each in one.assignments for path in each.paths}
        self._positions = {path: position for each in changes for path, position in each.others.items()}
        self._tensors = {id(tensor): tensor for tensor in model.tensors().values() if is_dense_data(tensor)}
        self._state = {key: tensor for key, tensor in self._tensors.items() if identity(tensor) in state}
        self._state |= {id(tensor): tensor for tensor in self._carried.values()}
        # How often each path has changed. A size may differ between calls, so it starts ahead.
        self._counts = collections.Counter(path for each in changes for path in each.symbolic)
        self._unknown: dict[str, Unknown] = {}
        self._choices: dict[Position, bool] = {}
        self._branched: list[str] = []

    def check(self, entries: list[Entry]) -> None:
        first = {}
        for at, entry in reversed(list(enumerate(entries))):  # Each starts from the model as it was traced.
            self._model.restore()
            self._now = self._model
            self._stand_in(self._tensors, Dependence.CONSTANT)
            self._stand_in(self._state, Dependence.THIS_CALL)
            self._terms.end_call()
            outlines = self._outlines()
            first[at] = self._call(entry, {})
        pending: list[tuple[int, dict[Position, bool]]] = [(at, {}) for at in first if at]
        for _ in range(_MOST_CALLS * len(entries)):
            if self._widen(outlines):
                pending = [(at, {}) for at in first]
            if not pending:
                return
            outlines = self._outlines()
            at, choices = pending.pop()
            if (term := self._call(entries[at], choices)) != first[at]:
                reads_tensor = term.dependence is Dependence.EARLIER_CALL
                suspects = [
                    path for path, is_tensor in self._positions.items() if bool(is_tensor) == reads_tensor
                ]
                raise self._refusal(self._branched or suspects)
            made = list(self._choices.items())
            pending += [(at, dict([*made[:n], (made[n][0], True)])) for n in range(len(choices), len(made))]
        raise self._refusal(self._branched)

    def _call(self, entry: Entry, choices: Mapping[Position, bool]) -> Term:
        """All that a program would show of one call: its results, and its inputs and state afterwards."""
        self._choices, self._branched = dict(choices), []
        for path, value in {**self._carried, **self._unknown}.items():
            if path in self._now.slots and self._now.slots[path].value is not value:
                self._now.assign(path, value)
        state = self._stand_in(self._state, Dependence.THIS_CALL)
        leaves = [
            self._fake(x, at, Dependence.THIS_CALL) if torch.is_tensor(x) else x
            for at, x in enumerate(entry.examples)
        ]
        try:
            args, kwargs = entry.arguments(leaves, self._tracer)
            with self._terms, self._tracer.tracing():
                result = with_dicts(entry.function(*args, **kwargs))
        except UnknownUsed as error:
            raise self._refusal([error.path], raised_at(error)) from None
        except Exception as error:
            raise self._refusal(self._branched, raised_at(error)) from error
        self._now = self._model.again()
        tensors = self._now.tensors()
        shown = result, leaves, [tensors.get(path) for path in self._carried]
        if used := [leaf._path for leaf in pytree.tree_leaves(shown) if type(leaf) is Unknown]:
            raise self._refusal(used)
        term = self._terms.of((pytree.tree_map_only(torch.Tensor, self._tracer.current, shown), state))
        self._check_tensors(tensors)
        self._terms.end_call()
        self._carry_attributes(tensors)
        return term

    def _carry_attributes(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """The next call gets the first tensor of each state, which must have what the new one has."""
        for path, old in self._carried.items():
            if path in tensors and ((attributes := users_attributes(tensors[path])) or vars(old)):
                vars(old).clear()
                vars(old).update(attributes)
                self._now.assign(path, old)
                self._now = self._model.again()

    def _check_tensors(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """A buffer that builds on its last value is meant as state, whether or not the results show it.

        State that got another shape through `.data` cannot be followed into the next call.
        """
        for path in self._positions.keys() & tensors.keys():
            tensor, value = tensors[path], self._tracer.current(tensors[path])
            is_reshaped = id(tensor) in self._state and (value.shape, value.dtype) != (
                tensor.shape,
                tensor.dtype,
            )
            if is_reshaped or (
                self._now.slots[path].store.is_registry and self._terms.builds_on_stale(value)
            ):
                raise self._refusal([path])

    def _decide(self, path: str) -> bool:
        self._branched.append(path)
        if len(self._branched) > _MOST_BRANCHES:
            raise UnknownUsed(path)
        return self._choices.setdefault(caller(), False)

    def _stand_in(self, tensors: Mapping[int, torch.Tensor], dependence: Dependence) -> list[torch.Tensor]:
        fakes = [self._fake(tensor, key, dependence) for key, tensor in tensors.items()]
        for tensor, fake in zip(tensors.values(), fakes, strict=True):
            self._tracer.represent(tensor, fake)
        return fakes

    def _fake(self, tensor: torch.Tensor, name: int, dependence: Dependence) -> torch.Tensor:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        self._terms.define(fake, name, dependence)
        return fake

    def _outlines(self) -> dict[str, object]:
        now, current = self._now, self._tracer.current
        tensors = {path: current(tensor) for path, tensor in now.tensors().items()}
        return {
            path: self._terms.of(tensors[path]) if path in tensors else now.outline(slot.value)
            for path, slot in now.slots.items()
            if path not in self._carried and path not in self._unknown
        }

    def _widen(self, before: Mapping[str, object]) -> bool:
        """Whether the last call changed anything. What has changed twice is unknown from now on."""
        after, slots = self._outlines(), self._now.slots
        changed = [path for path in {**before, **after} if before.get(path) != after.get(path)]
        self._counts.update(changed)
        for path in (path for path in changed if self._counts[path] > 1 and path in slots):
            value = slots[path].value
            is_shared = not isinstance(value, PLAIN)
            for each in [other for other in slots if slots[other].value is value] if is_shared else [path]:
                self._unknown[each] = Unknown(path, partial(could_spell_name, self._model), self._decide)
        return bool(changed)

    def _refusal(self, suspects: Collection[str], position: Position | None = None) -> CompileError:
        paths = list(dict.fromkeys(suspects or self._positions))
        tensors = [path for path in paths if self._positions.get(path)]
        if not tensors:
            return changing_value(paths, position)
        path, others = tensors[0], [f"'{path}'" for path in paths if path != tensors[0]]
        also = f" (it also changes {', '.join(others[:3])})" if others else ""
        if path in self._model.tensors():
            problem = f"assigns a tensor of another shape or dtype to '{path}'{also}"
        else:
            problem = f"keeps a tensor for later calls in '{path}', which has none at first{also}"
        return refusal(
            f"the model {problem}; state keeps its shape, so start with a tensor as large as it will get and "
            "write into it",
            self._positions[path],
        )
