"""Greedy decoding, a token to a call, with a cache of keys and values whose size is fixed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEADS, HEAD_SIZE = 30, 3, 64
CAPACITY = 128
PROMPT = range(1000, 1016)

# Takes a token and its position, and returns the next token's logits. It keeps its own cache.
Decoder = Callable[[int, int], Any]


def step_inputs() -> list[np.ndarray]:
    """A token, its position, then the keys and the values of each layer."""
    cache = np.zeros((2 * LAYERS, 1, HEADS, CAPACITY, HEAD_SIZE), np.float32)
    return [np.zeros((1, 1), np.int64), np.zeros((1, 1), np.int64), *cache]


def stepping(bind: Callable[[list[np.ndarray]], Callable[[], Any]]) -> Decoder:
    """A decoder from a compiled `models.Step`. `bind` gives the call that reads the arrays it is handed."""
    token_array, position_array, *layers = step_inputs()
    cache = np.stack(layers)
    call = bind([token_array, position_array, *cache])

    def decode(token: int, position: int) -> Any:
        token_array[...], position_array[...] = token, position
        logits, added = call()
        cache[:, :, :, position : position + 1] = np.asarray(added)
        return logits

    return decode


def generating(decode: Decoder) -> Callable[[], Any]:
    """A call that generates one more token after the prompt, and starts over when the cache is full."""
    for position, token in enumerate(PROMPT[:-1]):
        decode(token, position)
    start = state = PROMPT[-1], len(PROMPT) - 1

    def call() -> Any:
        nonlocal state
        logits = np.asarray(decode(*state))
        state = (int(logits.argmax()), state[1] + 1) if state[1] + 1 < CAPACITY else start
        return logits

    return call
