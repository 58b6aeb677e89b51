"""Feeds tokens to the model, and remembers those whose keys and values the program's state holds."""

from __future__ import annotations

import numpy as np

from devir.runtime.execute.executor import Executor
from devir.runtime.saved.generation import Settings

# Attention reads the cache up to a multiple of this, so that most steps have the sizes of the step before,
# and reuse its frame and its CUDA graph.
SPAN_STEP = 128


class Cache:
    def __init__(self, executor: Executor, settings: Settings) -> None:
        self._run, self._settings = executor.run_in_turn, settings
        self._tokens = np.zeros((settings.max_batch, settings.max_length), np.int64)
        self._mask = np.zeros(self._tokens.shape, bool)
        self._source_mask: tuple[np.ndarray, ...] = ()
        self._rows = self._filled = 0

    def forget(self) -> None:
        self._filled = 0

    def encode(self, source: np.ndarray, mask: np.ndarray) -> None:
        """Runs the encoder, on whose result all of the decoder's cache depends."""
        self.forget()
        self._source_mask = (mask,)
        self._run("encode", (source, mask))

    def start(self, tokens: np.ndarray, mask: np.ndarray) -> None:
        """Computes the logits that follow a prompt, from where it first differs from what is cached."""
        rows, length = tokens.shape
        known = min(self._filled, length - 1) if rows <= self._rows else 0
        same = self._tokens[:rows, :known] == tokens[:, :known]
        same &= self._mask[:rows, :known] == mask[:, :known]
        self._rows, self._filled = rows, int(same.all(0).cumprod().sum())
        self._tokens[:rows, :length], self._mask[:rows, :length] = tokens, mask
        positions = np.where(mask, mask.cumsum(1) - 1, 0)
        while self._filled < length:
            self._feed(positions[:, self._filled : self._filled + self._settings.chunk])

    def append(self, tokens: np.ndarray) -> None:
        """Computes the logits that follow one more token in each row."""
        self._tokens[: self._rows, self._filled], self._mask[: self._rows, self._filled] = tokens, True
        self._feed(self._last_positions + 1)

    def _feed(self, positions: np.ndarray) -> None:
        rows, count = positions.shape
        start, stop = self._filled, self._filled + count
        mask = np.zeros((rows, min(stop + -stop % SPAN_STEP, self._settings.max_length)), bool)
        mask[:, :stop] = self._mask[:rows, :stop]
        arguments = (
            self._tokens[:rows, start:stop],
            positions,
            np.arange(start, stop),
            mask,
            *self._source_mask,
        )
        self._run("step" if count == 1 else "prefill", arguments)
        self._filled, self._last_positions = stop, positions[:, -1:]
