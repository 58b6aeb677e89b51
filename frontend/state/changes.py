"""Compares a model before and after its traced call, and turns assignments of tensors into writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from devir.dialect.diagnostics import Position
from devir.frontend.aliasing.views import repeats, storages
from devir.frontend.graph.symbols import SYMBOLIC
from devir.frontend.origins import refusal
from devir.frontend.state.snapshot import Snapshot
from devir.frontend.torch_internals import annotate, pytree, statically_known_true, sym_eq
from devir.frontend.tracing.tracer import Tracer

# The key of the annotation on each write that stands for an assignment.
ASSIGNMENT = "devir_assignment"


@dataclass
class Assignment:
    """The slots at `paths`, which held the model's tensor `old`, got a new one of its shape and dtype."""

    old: torch.Tensor
    position: Position | None
    has_other_strides: bool
    repeats: bool  # The new tensor has elements that overlap.
    has_new_data: bool  # `old.data` was assigned to, which shows wherever `old` is held.
    paths: list[str] = field(default_factory=list)
    # What else shares the new tensor's memory: by its path, each with the model's tensor that was there.
    sharers: dict[str, torch.Tensor | None] = field(default_factory=dict)


@dataclass
class Changes:
    assignments: list[Assignment] = field(default_factory=list)
    others: dict[str, Position | None] = field(default_factory=dict)  # the paths that changed in other ways
    symbolic: set[str] = field(default_factory=set)  # those of them that got a size, or a number from data


class Watch:
    """Made just before the traced call. `originals` has the model's own tensors, by their stand-ins' ids."""

    def __init__(
        self,
        model: Snapshot,
        arguments: Mapping[str, Any],
        originals: Mapping[int, torch.Tensor],
        tracer: Tracer,
    ) -> None:
        self._model, self._arguments = model, Snapshot([("", SimpleNamespace(**arguments))])
        self._originals, self._tracer = originals, tracer
        self._old = {path: tracer.current(tensor) for path, tensor in model.tensors().items()}
        self._inputs = self._arguments.tensors()

    def finish(self, result: Any) -> tuple[Any, Changes]:
        """Trace the writes that the call's assignments amount to. The result is as it was before them."""
        current, after, changes = self._tracer.current, self._model.again(), Changes()
        new = {path: current(tensor) for path, tensor in after.tensors().items()}
        found: dict[tuple[int, int], Assignment] = {}
        for path in {**self._model.slots, **after.slots}:
            if path in self._old and path in new:
                old, value = self._old[path], new[path]
                if _is_same_view(old, value):
                    continue
                if id(old) in self._originals and _fits(old, value):
                    found.setdefault((id(old), id(value)), self._assignment(old, value)).paths.append(path)
                    continue
            elif _outline(self._model, path) == _outline(after, path):
                continue
            changes.others[path] = self._tracer.position_of(new[path]) if path in new else None
            if path in after.slots and isinstance(after.slots[path].value, SYMBOLIC):
                changes.symbolic.add(path)
        changes.assignments = list(found.values())
        self._find_sharers(changes.assignments, new)
        result = pytree.tree_map_only(torch.Tensor, current, result)
        writes = [(self._old[each.paths[0]], new[each.paths[0]]) for each in changes.assignments]
        # One whose elements overlap is traced again, with memory of its own.
        writes = [(old, value) for old, value in writes if not repeats(old)]
        return self._write(writes + self._input_writes(result), result), changes

    def _assignment(self, old: torch.Tensor, new: torch.Tensor) -> Assignment:
        has_same_strides = statically_known_true(sym_eq(old.stride(), new.stride()))
        position, has_new_data = self._tracer.position_of(new), self._tracer.current(old) is not old
        return Assignment(
            self._originals[id(old)], position, not has_same_strides, repeats(new), has_new_data
        )

    def _find_sharers(self, assignments: Iterable[Assignment], new: Mapping[str, torch.Tensor]) -> None:
        holders = defaultdict(list)
        for path, tensor in {**self._inputs, **new}.items() if assignments else ():
            for storage in storages(tensor):
                holders[storage].append(path)
        for each in assignments:
            paths = (path for storage in storages(new[each.paths[0]]) for path in holders[storage])
            each.sharers = {
                path: self._originals.get(id(self._old.get(path))) for path in paths if path not in each.paths
            }

    def _input_writes(self, result: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Those that `x.data = new` amounts to. A program cannot change the containers that it is given."""
        current, returned = self._tracer.current, set(map(id, pytree.tree_leaves(result)))
        for path, tensor in self._arguments.again().tensors().items():
            if (
                self._tracer.unmoved(tensor) is not self._inputs.get(path)
                and id(current(tensor)) not in returned
            ):
                raise refusal(
                    f"the model stores a tensor in its argument, at '{path}', where the caller of a compiled "
                    "program would not find it; return the tensor, or write into the old one with copy_",
                    self._tracer.position_of(tensor),
                )
        moved = {path: old for path, old in self._inputs.items() if not _is_same_view(old, current(old))}
        for path, old in moved.items():
            if not _fits(old, current(old)):
                raise refusal(f"the model changes the shape or dtype of its input '{path}'; use a new tensor")
        return [(old, current(old)) for old in moved.values()]

    def _write(self, writes: list[tuple[torch.Tensor, torch.Tensor]], result: Any) -> Any:
        if not writes:
            return result
        targets, values = zip(*writes, strict=True)
        with self._tracer.tracing():
            result, values = pytree.tree_map_only(torch.Tensor, torch.clone, (result, values))
        with annotate({ASSIGNMENT: True}):
            for target, value in zip(targets, values, strict=True):
                self._tracer.write(target, value)
        return result


def _outline(snapshot: Snapshot, path: str) -> Any:
    return snapshot.outline(snapshot.slots[path].value) if path in snapshot.slots else None


def _fits(old: torch.Tensor, new: torch.Tensor) -> bool:
    is_alike = old.dtype == new.dtype and old.layout is new.layout is torch.strided
    return is_alike and old.dim() == new.dim() and statically_known_true(sym_eq(old.shape, new.shape))


def _is_same_view(old: torch.Tensor, new: torch.Tensor) -> bool:
    if old is new or not _fits(old, new) or storages(old) != storages(new):
        return old is new
    return statically_known_true(sym_eq(*((*each.stride(), each.storage_offset()) for each in (old, new))))
