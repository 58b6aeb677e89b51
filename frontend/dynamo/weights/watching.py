"""Notices changes to weights, however they were made, without reading the large ones.

PyTorch's version counter misses writes through `.data` and NumPy, so the memory itself is watched. A small
weight is compared with a copy. A large one that PyTorch allocated gets a copy-on-write mark, and one that
is mapped from a file is left to `mapped`. No other weight can be watched.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from devir.frontend import torch_internals as internals
from devir.frontend.dynamo.weights.mapped import MappedSpans, private_mappings
from devir.runtime.device import CPU
from devir.runtime.interop.torch_adapter import to_torch
from devir.runtime.memory import layout
from devir.runtime.memory.storage import Storage

SMALL_BYTES = 16 << 10
# A weight counts as changed once it has lost its mark before so many calls in a row, as hashing it is slow.
MOST_ALARMS = 8

# Dynamo's guards may skip a module's own tensors, so even their shapes are compared here.
_PLACE: list[Callable[[Any], Any]] = [
    internals.storage_address,
    torch.Tensor.storage_offset,
    torch.Tensor.stride,
    operator.attrgetter("shape", "dtype"),
]

_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, _Mark] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class _Watcher(Protocol):
    positions: list[int]

    def changed(self, tensors: Any) -> Iterable[int]: ...


class Watch:
    """Watches those of some tensors that can be watched, and lists them in `positions`.

    It holds neither the tensors nor their memory, so it is of no use once one of their storages has gone.
    """

    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        on_cpu = {at: each for at, each in tensors.items() if each.is_cpu}
        small = {at: each for at, each in on_cpu.items() if len(_span(each)) <= SMALL_BYTES}
        large = {at: each for at, each in on_cpu.items() if at not in small}
        marked = _Marks(large)
        mapped = list(_mapped({at: each for at, each in large.items() if at not in marked.positions}))
        watchers: list[_Watcher] = [_Copies(small), marked, *mapped]
        self._watchers = [each for each in watchers if each.positions]
        self.positions = sorted(at for each in self._watchers for at in each.positions)
        self._places = _places([tensors[at] for at in self.positions])
        self._addresses = set(self._places[0])

    def shares_memory(self, tensor: torch.Tensor) -> bool:
        return internals.storage_address(tensor) in self._addresses

    def changed(self, tensors: Any) -> list[int]:
        """`tensors` has the same objects at the same positions as before. Every call runs this."""
        places = _places([tensors[at] for at in self.positions])
        if places != self._places:  # The memory that was watched may be gone.
            before, now = zip(*self._places, strict=True), zip(*places, strict=True)
            return [at for at, old, new in zip(self.positions, before, now, strict=True) if old != new]
        return [at for watcher in self._watchers for at in watcher.changed(tensors)]


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """A watched tensor's elements in a storage of their own, so that reading them leaves its mark."""
    if not tensor.numel():
        return tensor
    return (
        to_torch(_bytes(tensor, _span(tensor))).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
    )


def digest_of(tensor: torch.Tensor) -> bytes:
    """Of the memory of a tensor that has just been watched."""
    mark = _marks.get(tensor.untyped_storage())
    if mark and mark.digest and len(_span(tensor)) > SMALL_BYTES:
        return mark.digest
    return hashlib.sha256(_bytes(tensor, _span(tensor)).data).digest()


def _places(tensors: list[torch.Tensor]) -> list[list[Any]]:
    return [list(map(part, tensors)) for part in _PLACE]


def _span(tensor: torch.Tensor) -> range:
    """The addresses from its first element to the end of its last."""
    start = internals.storage_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()
    view = layout.StridedView(tuple(tensor.shape), tensor.stride(), tensor.element_size())
    return range(start, start + (view.span()[1] if tensor.numel() else 0))


def _bytes(tensor: torch.Tensor, span: range) -> NDArray[np.uint8]:
    if not span:
        return np.empty(0, np.uint8)
    return Storage(span.start, len(span), CPU).bytes()


class _Copies:
    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        self.positions = list(tensors)
        self._memory = [_bytes(each, _span(each)).data for each in tensors.values()]
        self._copies = list(map(bytes, self._memory))
        self._joined = b"".join(self._copies)

    def changed(self, tensors: Any) -> Iterable[int]:
        if b"".join(self._memory) == self._joined:
            return ()
        compared = zip(self.positions, self._memory, self._copies, strict=True)
        return [at for at, now, before in compared if bytes(now) != before]


class _Mark:
    """A storage's copy-on-write mark, which all programs share, and the storage's digest when it was set.

    Saving a tensor removes the mark too, and the digest then shows that nothing has changed.
    """

    digest: bytes | None = None

    @staticmethod
    def renewed(tensor: torch.Tensor, exported: Callable[[], set[int]]) -> _Mark:
        """Its digest is None if the tensor cannot be watched this way."""
        storage = tensor.untyped_storage()
        with _lock, internals.untraced():
            mark = _marks.setdefault(storage, _Mark())
            if mark.digest is None or not internals.is_copy_on_write(tensor):
                mark.digest = None
                if _can_be_marked(tensor, exported):
                    with contextlib.suppress(RuntimeError):  # for memory that PyTorch did not allocate
                        internals.mark_copy_on_write(tensor)
                        start = internals.storage_address(tensor)
                        whole = _bytes(tensor, range(start, start + storage.nbytes()))
                        mark.digest = hashlib.sha256(whole.data).digest()
        return mark


def _can_be_marked(tensor: torch.Tensor, exported: Callable[[], set[int]]) -> bool:
    """A mark does not see the writes of a library that already has the tensor's address."""
    # Some releases of PyTorch fail on a marked tensor once it has been resized, which a buffer may be.
    if not isinstance(tensor, torch.nn.Parameter) or _is_exported(tensor):
        return False
    storage = tensor.untyped_storage()
    # A NumPy view holds a tensor of its own, and PyTorch never resizes a storage that has had one.
    has_aliases = internals.storage_holders(storage) > 1
    return not has_aliases or (storage.resizable() and internals.storage_address(tensor) not in exported())


def _is_exported(tensor: torch.Tensor) -> bool:
    """Whether DLPack may have shared it, which it does only for tensors that need no gradient."""
    return not tensor.requires_grad and internals.is_held_natively(tensor)


def _exported_addresses() -> set[int]:
    """This takes long, so it is asked only about weights that have aliases, such as those in a state dict."""
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    return {
        internals.storage_address(each)
        for each in tensors
        if _is_exported(each) and internals.has_storage(each)
    }


class _Marks:
    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        exported = functools.cache(_exported_addresses)
        marks = {at: _Mark.renewed(each, exported) for at, each in tensors.items()}
        self.positions = [at for at, mark in marks.items() if mark.digest is not None]
        self._marks = [marks[at] for at in self.positions]
        self._digests = [mark.digest for mark in self._marks]
        self._alarms = 0

    def changed(self, tensors: Any) -> Iterable[int]:
        own = [tensors[at] for at in self.positions]
        digests = map(operator.attrgetter("digest"), self._marks)
        if all(map(internals.is_copy_on_write, own)) and list(digests) == self._digests:
            self._alarms = 0
            return ()
        self._alarms += 1
        if self._alarms >= MOST_ALARMS and (
            lost := [at for at in self.positions if not internals.is_copy_on_write(tensors[at])]
        ):
            return lost
        exported = functools.cache(_exported_addresses)
        compared = zip(self.positions, own, self._marks, self._digests, strict=True)
        return [
            at
            for at, tensor, mark, digest in compared
            if _Mark.renewed(tensor, exported) is not mark or mark.digest != digest
        ]


class _Mapped:
    def __init__(self, path: str, spans: Mapping[int, range]) -> None:
        self.positions, self._spans = list(spans), MappedSpans(path, list(spans.values()))

    def changed(self, tensors: Any) -> Iterable[int]:
        return [self.positions[at] for at in self._spans.written()]


def _mapped(tensors: Mapping[int, torch.Tensor]) -> Iterable[_Mapped]:
    """A watcher for each file, of the tensors in it that have not been written so far."""
    spans = {at: _span(each) for at, each in tensors.items()}
    with contextlib.suppress(OSError):
        for addresses, path in private_mappings() if spans else ():
            inside = {
                at: span for at, span in spans.items() if span[0] in addresses and span[-1] in addresses
            }
            written = inside and set(_Mapped(path, inside).changed(tensors))
            if clean := {at: span for at, span in inside.items() if at not in written}:
                yield _Mapped(path, clean)
