"""Chooses each next token. The host marks the penalized and banned tokens, and the device does the rest."""

from __future__ import annotations

import sys

import numpy as np

from devir.runtime.errors import ExecutionError
from devir.runtime.generation.options import Options
from devir.runtime.program import Program


def token_array(tokens: object) -> np.ndarray:
    return np.array(tokens, np.int64).reshape(-1)


class Sampler:
    """For one call of `generate`, which makes sequences of at most `limit` tokens."""

    def __init__(
        self,
        program: Program,
        options: Options,
        vocabulary: int,
        prompt: np.ndarray,
        mask: np.ndarray,
        limit: int,
    ) -> None:
        self._options, self._limit, self._prompt_length = options, limit, prompt.shape[1]
        self._entry = program["sample" if options.do_sample else "choose"]
        self._random = np.random.default_rng(_seed(options)) if options.do_sample else None
        self._penalty = np.array(options.repetition_penalty, np.float32)
        self._seen = np.zeros((len(prompt), vocabulary), bool)
        self._banned = np.zeros_like(self._seen)
        for seen, tokens, padding in zip(self._seen, prompt, mask.argmax(1), strict=True):
            _mark(seen, tokens[padding:])

    def next_tokens(self, sequences: np.ndarray) -> np.ndarray:
        options, rows = self._options, len(sequences)
        self._ban(sequences)
        arguments = [self._seen, self._penalty, self._banned]
        if self._random is not None:
            limits = options.temperature, options.top_k or self._seen.shape[1], options.top_p
            arguments += [*(np.array(each, np.float32) for each in limits), self._random.random(rows)]
        tokens = self._entry(*arguments)
        if tokens.min() < 0:
            raise ExecutionError(
                "no token can be chosen: the logits have a NaN or an infinity, or every token is banned; "
                "check the options, or load the model in float32"
            )
        self._seen[np.arange(rows), tokens] = True
        return tokens

    def _ban(self, sequences: np.ndarray) -> None:
        options, length = self._options, sequences.shape[1]
        banned, made = self._banned, length - self._prompt_length
        banned[:] = False
        if 0 < (size := options.no_repeat_ngram_size) <= length:
            for row, tokens in zip(banned, sequences, strict=True):
                ngrams = np.lib.stride_tricks.sliding_window_view(tokens, size)
                _mark(row, ngrams[(ngrams[:, :-1] == tokens[length - size + 1 :]).all(1), -1])
        if length < options.min_length if options.min_new_tokens is None else made < options.min_new_tokens:
            _mark(banned, options.eos_token_id)
        for at, forced in (1, options.forced_bos_token_id), (self._limit - 1, options.forced_eos_token_id):
            if length == at and forced is not None:
                banned[:] = True
                _mark(banned, forced, False)
        _mark(banned, options.suppress_tokens)
        if made == (self._prompt_length == 1 and options.forced_bos_token_id is not None):
            _mark(banned, options.begin_suppress_tokens)


def _mark(flags: np.ndarray, tokens: object, value: bool = True) -> None:
    """A token outside the vocabulary is never chosen anyway."""
    chosen = token_array(tokens)
    flags[..., chosen[chosen < flags.shape[-1]]] = value


def _seed(options: Options) -> int | None:
    """Without a seed of its own, a call follows `torch.manual_seed`, as Hugging Face's does."""
    if options.seed is None and (torch := sys.modules.get("torch")):
        return int(torch.randint(1 << 62, (), device="cpu"))
    return options.seed
