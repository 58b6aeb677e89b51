"""Keys and values in tensors of a fixed size, behind transformers' `Cache` interface."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from devir.frontend.origins import refusal

# A window's layer keeps all its keys too. The model's own mask hides those that have left the window.
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Stored(NamedTuple):
    """One layer's state, of the shape [batch, heads, length, depth]."""

    keys: Tensor
    values: Tensor


def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    """Unlike PyTorch's own, they take no memory until they are written, and tracing writes nothing."""
    return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def storage_like(cache: Any, rows: int, length: int, model: str) -> list[Stored | None]:
    """Room for what the model has put into `cache`, which is None for a layer that keeps nothing."""
    if type(cache) is not cache_utils.DynamicCache:
        kept = "returns no cache" if cache is None else f"keeps a {type(cache).__name__}"
        raise refusal(f"{model} {kept}, but a generator needs a cache of attention's keys and values")
    storage: list[Stored | None] = []
    layers: list[Any] = cache.layers
    for number, layer in enumerate(layers):
        if type(layer) not in _PLAIN_LAYERS:
            raise refusal(
                f"layer {number} of {model} keeps a {type(layer).__name__}, "
                "but a generator can keep only attention's keys and values"
            )
        if layer.is_initialized:
            pair = layer.keys, layer.values
            storage.append(Stored(*(zeros(x.dtype, rows, x.shape[1], length, x.shape[3]) for x in pair)))
        else:
            storage.append(None)
    return storage


def leading(stored: Tensor, rows: int) -> Tensor:
    """Its first rows. A generator for one row needs no slice."""
    return stored if len(stored) == 1 else stored[:rows]


class _Layer(cache_utils.CacheLayerMixin):
    """Writes at `slots`, and shows the first `span` places of the first `rows` rows."""

    is_compileable, is_sliding = True, False

    def __init__(self, stored: Stored | None, rows: int, span: int, slots: Tensor | None, start: Any) -> None:
        super().__init__()
        self._stored, self._rows, self._span, self._slots, self._start = stored, rows, span, slots, start
        self.is_initialized = True
        if slots is None:
            self._show()

    def _show(self) -> None:
        if self._stored is not None:
            self.keys, self.values = (leading(x, self._rows).narrow(2, 0, self._span) for x in self._stored)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The storage exists from the start."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert self._stored is not None and self._slots is not None
        for stored, new in zip(self._stored, (key_states, value_states), strict=True):
            leading(stored, self._rows).index_copy_(2, self._slots, new)
        self._show()
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._span, 0

    def get_seq_length(self) -> Any:
        return self._start

    def get_max_length(self) -> int:
        return self._span


def writing_cache(storage: list[Stored | None], rows: int, span: int, slots: Tensor) -> cache_utils.Cache:
    start = slots[0]
    return cache_utils.Cache([_Layer(stored, rows, span, slots, start) for stored in storage])


def full_cache(storage: list[Stored | None], rows: int, span: int) -> cache_utils.Cache:
    """One that is only read, as the encoder's keys and values are."""
    # transformers asks only whether the length is 0, which is best not asked of a symbol.
    return cache_utils.Cache([_Layer(stored, rows, span, None, 1) for stored in storage])
