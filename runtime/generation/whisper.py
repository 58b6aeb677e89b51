"""Whisper's own `generate`, which builds the decoder's prompt and leaves it out of the result."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from devir.runtime.errors import ArgumentError, ExecutionError
from devir.runtime.generation.generator import Generator, Request
from devir.runtime.generation.inputs import as_array, check_batch
from devir.runtime.generation.options import read_options
from devir.runtime.generation.sampler import token_array
from devir.runtime.saved.generation import Whisper


class WhisperGenerator(Generator):
    """For clips that fit the encoder's window, without timestamps."""

    @property
    def _whisper(self) -> Whisper:
        assert self._settings.whisper is not None
        return self._settings.whisper

    def _begin(self, inputs: Any, attention_mask: Any, given: dict[str, Any]) -> Request:
        language, task = given.pop("language", self._whisper.language), given.pop("task", self._whisper.task)
        options = read_options(self._defaults, given | {"do_sample": False})
        options = replace(options, do_sample=given.get("temperature") is not None and options.temperature > 0)
        features = self._features(inputs)
        self._cache.encode(features, np.ones((len(features), self._whisper.encoded_length), bool))
        prompt = self._prompt(np.full((len(features), 1), self._start_token(options)), language, task)
        if options.max_length is not None:
            options = replace(
                options, max_length=min(options.max_length + prompt.shape[1], self._whisper.max_length)
            )
        return Request(prompt, np.ones(prompt.shape, bool), options)

    def _features(self, inputs: Any) -> np.ndarray:
        features, (bins, frames) = as_array("input_features", inputs), self._whisper.window
        if features.ndim != 3 or not features.size or features.shape[1] != bins or features.shape[2] > frames:
            raise ArgumentError(
                f"input_features must have the shape [batch, {bins}, at most {frames}], "
                f"but has {list(features.shape)}; cut longer audio into clips"
            )
        check_batch("input_features", features, self._settings)
        return np.pad(features.astype(np.float32), ((0, 0), (0, 0), (0, frames - features.shape[2])))

    def _prompt(self, start: np.ndarray, language: Any, task: Any) -> np.ndarray:
        whisper, rows = self._whisper, len(start)
        columns: list[Any] = list(whisper.forced) if language is None and task is None else []
        if language is not None:
            names = language if isinstance(language, list | tuple) else [language] * rows
            if len(names) != rows:
                raise ArgumentError(
                    f"language has {len(names)} items; give one, or one for each of {rows} clips"
                )
            columns = [[_token("language", name, whisper.languages) for name in names]]
        elif whisper.languages and columns[:1] in ([], [None]):
            columns[:1] = [self._detected_languages(start)]
        if task is not None or (language is not None and whisper.tasks):
            columns.append(_token("task", task or "transcribe", whisper.tasks))
        if whisper.no_timestamps is not None and not (
            columns and np.array_equal(columns[-1], whisper.no_timestamps)
        ):
            columns.append(whisper.no_timestamps)
        return np.column_stack(
            [start, *(np.broadcast_to(each, rows) for each in columns if each is not None)]
        )

    def _detected_languages(self, start: np.ndarray) -> np.ndarray:
        banned = np.ones((len(start), self._settings.vocabulary), bool)
        banned[:, list(self._whisper.languages.values())] = False
        self._cache.start(start, np.ones(start.shape, bool))
        return self["choose"](np.zeros_like(banned), np.ones((), np.float32), banned)

    def _result(self, request: Request, sequences: np.ndarray) -> np.ndarray:
        options, no_timestamps = request.options, self._whisper.no_timestamps
        if options.return_dict_in_generate:
            return sequences
        tokens = sequences[:, request.prompt.shape[1] :]
        lengths = (~np.isin(tokens, token_array(options.eos_token_id))).cumprod(1).sum(1)
        is_text = np.arange(tokens.shape[1]) < lengths[:, None]
        tokens = np.where(is_text, tokens, options.pad_token_id or 0)[:, : lengths.max()]
        if no_timestamps is not None and (np.minimum(tokens[:, 1:], tokens[:, :-1]) > no_timestamps).any():
            raise ExecutionError(
                "the model split the clip with timestamps, which a generator does not follow; "
                f"add the tokens after {no_timestamps} to suppress_tokens"
            )
        return tokens


def _token(option: str, name: Any, tokens: dict[str, int]) -> int:
    if str(name).lower() not in tokens:
        known = f"it knows {', '.join(list(tokens)[:4])} and so on" if tokens else f"leave out {option}"
        raise ArgumentError(f"the model has no token for {option}={name!r}; {known}")
    return tokens[name.lower()]
