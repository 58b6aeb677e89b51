"""Every value that a model can reach, by its path, and the means to put them all back."""

from __future__ import annotations

import collections
import io
import operator
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from devir.frontend.state.stores import ITEM, Store, companions_of, contents_of, is_users_function, stores_of
from devir.frontend.state.unknown import Unknown

PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.Size, torch.dtype, torch.device)
_LEAVES = (*PLAIN, Unknown, *weakref.ProxyTypes)
_CONTAINERS = {dict, collections.OrderedDict, list, set}
# A container of more plain values than this, such as a vocabulary, is compared as a whole.
_MOST_PLAIN_SLOTS = 256


class Slot(NamedTuple):
    """`value` is the item `key` of `store`, which belongs to the value at the path `parent`."""

    value: Any
    store: Store
    key: Any
    parent: str


class Snapshot:
    """The attributes, items, closure variables and global variables that lead from `roots` to anything.

    An object's parts are listed under the shortest path to it. As a context manager, it restores them.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.roots = list(roots)
        self.slots: dict[str, Slot] = {}
        self._items: list[tuple[Store, dict[Any, Any]]] = []
        self._empty: list[Any] = []
        self._contents: list[tuple[Any, Any]] = []
        self._outlines: dict[int, tuple[Any, object]] = {}  # each with the object that keeps the id taken
        # The parts of code come last, so that what the model itself holds has its own path.
        pending, code = collections.deque(self.roots), collections.deque[tuple[str, Any]]()
        while pending or code:
            path, value = (pending or code).popleft()
            if issubclass(type(value), _LEAVES) or id(value) in self._outlines:
                continue
            if type(value) in _CONTAINERS and not value:  # Each module has a dozen, for its hooks.
                self._empty.append(value)
                self._outlines[id(value)] = value, type(value)
            else:
                pending += self._visit(path, value)
                code += ((path, companion) for companion in companions_of(value))

    def _visit(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        outline: list[Any] = [value.__code__ if isinstance(value, types.FunctionType) else None]
        if contents := contents_of(value):
            self._contents.append((contents, contents.read()))
            outline.append(self._contents[-1][1])
        stores = list(stores_of(value))
        for store in stores:
            items = store.read()
            self._items.append((store, items))
            if store.label == ITEM:
                outline.append(frozenset(items))
                if len(items) > _MOST_PLAIN_SLOTS and all(issubclass(type(x), PLAIN) for x in items.values()):
                    outline.append(tuple(items.values()))
                    continue
            for key, item in items.items():
                shown = key if isinstance(key, PLAIN) else id(key)
                name = store.label.format(path=path, key=shown).removeprefix(".")
                while name in self.slots:
                    name += "'"
                self.slots[name] = Slot(item, store, key, path)
                yield name, item
        self._outlines[id(value)] = value, (type(value), path, *outline) if stores or contents else id(value)

    def again(self) -> Snapshot:
        return Snapshot(self.roots)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            path: slot.value
            for path, slot in self.slots.items()
            if issubclass(type(slot.value), torch.Tensor)
        }

    def objects(self) -> list[Any]:
        return [value for value, _ in self._outlines.values()]

    def functions(self) -> list[types.FunctionType]:
        """Those that are not from an installed package."""
        return list(filter(is_users_function, self.objects()))

    def iterators(self) -> list[str]:
        """The paths of those whose position is not in any slot."""
        kinds = {path: type(slot.value) for path, slot in self.slots.items()}
        chosen = {
            kind
            for kind in set(kinds.values())
            if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)
        }
        return [
            path
            for path, kind in kinds.items()
            if kind in chosen and not any(stores_of(self.slots[path].value))
        ]

    def outline(self, value: Any) -> object:
        """Equal for values other than tensors that are alike, apart from what their own slots hold."""
        if issubclass(type(value), PLAIN):
            return type(value), repr(value)
        return self._outlines.get(id(value), (value, id(value)))[1]

    def assign(self, path: str, value: Any) -> None:
        _, store, key, parent = self.slots[path]
        if store.write:
            store.write(store.read() | {key: value})
        elif owner := self.slots.get(parent):
            old = self._read(parent)
            if isinstance(old, tuple) and type(old) is type(owner.value):
                items = (next(stores_of(old)).read() | {key: value}).values()
                self.assign(parent, getattr(old, "_make", type(old))(items))

    def _read(self, path: str) -> Any:
        """What the slot holds now, which for a tuple's item depends on the tuple that is there now."""
        _, store, key, parent = self.slots[path]
        if not store.write and parent in self.slots:
            store = next(stores_of(self._read(parent)), store)
        return store.read().get(key)

    def restore(self) -> None:
        for store, items in self._items:
            now = store.read()
            is_same = now.keys() == items.keys() and all(map(operator.is_, now.values(), items.values()))
            if store.write and not is_same:
                store.write(items)
        for container in self._empty:
            container.clear()
        for contents, saved in self._contents:
            if contents.read() != saved:
                contents.write(saved)

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
