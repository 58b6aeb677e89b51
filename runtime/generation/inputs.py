"""The tensors that `generate` is given, as checked NumPy arrays, and the way back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from devir.runtime.errors import ArgumentError
from devir.runtime.interop.libraries import find_adapter, host_array
from devir.runtime.interop.torch_adapter import TORCH, to_torch
from devir.runtime.saved.generation import Settings


def converter_like(given: Any) -> Callable[[np.ndarray], Any]:
    """Copies a result to a PyTorch tensor on the device of `given` if that is one, and else to an array."""
    if TORCH.owns(type(given)):
        return lambda array: to_torch(array.copy()).to(given.device)
    return np.copy


def as_array(name: str, given: Any) -> np.ndarray:
    try:
        array = host_array(given) if find_adapter(type(given)) else np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not an array ({error}); pad its rows to one length") from None
    if not np.can_cast(array.dtype, np.float64):
        raise ArgumentError(f"{name} must hold numbers, but is a {type(given).__name__}; use the tokenizer")
    return array


def check_batch(name: str, array: np.ndarray, settings: Settings) -> None:
    if len(array) > settings.max_batch:
        raise ArgumentError(
            f"{name} has {len(array)} rows, but the generator has room for {settings.max_batch}; "
            f"compile it with max_batch={len(array)}"
        )


def read_tokens(name: str, given: Any, settings: Settings) -> np.ndarray:
    tokens = as_array(name, given)
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        raise ArgumentError(
            f"{name} must be integers of the shape [batch, length], with at least one token, "
            f"but is {tokens.dtype}{list(tokens.shape)}"
        )
    check_batch(name, tokens, settings)
    if tokens.shape[1] > settings.max_length:
        raise ArgumentError(
            f"{name} has {tokens.shape[1]} tokens, but the generator has room for {settings.max_length}; "
            "shorten it, or compile with a greater max_length"
        )
    if tokens.min() < 0:
        raise ArgumentError(f"{name} has the token {tokens.min()}; tokens are 0 or more")
    return tokens.astype(np.int64)


def read_mask(given: Any, tokens: np.ndarray, pad: int | None, stops: np.ndarray) -> np.ndarray:
    """Without one, padding tokens are hidden, unless they are also stop tokens."""
    if given is None:
        return np.ones(tokens.shape, bool) if pad is None or pad in stops else tokens != pad
    mask = as_array("attention_mask", given)
    if mask.shape != tokens.shape or not np.isin(mask, (0, 1)).all():
        raise ArgumentError(
            f"attention_mask must be zeros and ones of the tokens' shape, {list(tokens.shape)}; "
            f"it has the shape {list(mask.shape)} and the values {np.unique(mask)[:4].tolist()}"
        )
    return mask.astype(bool)
