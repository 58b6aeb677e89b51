"""A compiled language model, as its user calls it."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from devir.runtime.errors import ArgumentError, ExecutionError
from devir.runtime.generation.cache import Cache
from devir.runtime.generation.inputs import converter_like, read_mask, read_tokens
from devir.runtime.generation.options import Options, read_options
from devir.runtime.generation.sampler import Sampler, token_array
from devir.runtime.program import Program
from devir.runtime.saved.format import Contents
from devir.runtime.saved.generation import Settings

DEFAULT_NEW_TOKENS = 20


@dataclass(frozen=True)
class Output:
    """What `return_dict_in_generate=True` gives."""

    sequences: Any
    logits: tuple[Any, ...] | None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class Request(NamedTuple):
    prompt: np.ndarray  # the decoder's
    mask: np.ndarray
    options: Options


class Generator(Program):
    """A program that generates tokens, from `devir.compile_generator` or `devir.load`."""

    def __init__(self, contents: Contents, settings: Settings) -> None:
        super().__init__(contents)
        self._settings, self._cache = settings, Cache(self._executor, settings)
        self._defaults = json.loads(settings.defaults)
        self._busy = threading.Lock()

    def generate(
        self,
        inputs: Any = None,
        generation_config: Any = None,
        *,
        attention_mask: Any = None,
        streamer: Any = None,
        **options: Any,
    ) -> Any:
        """Each row of the prompt and the tokens that follow it, as Hugging Face's `generate` gives them.

        Args:
            inputs: Tokens of the shape [batch, length], padded on the left, or an encoder's input. It may
                also be given under the model's name for it, such as `input_ids`.
            generation_config: A `GenerationConfig`, whose options replace those of the model's own.
            attention_mask: 0 for padding, and 1 for the other tokens.
            streamer: Its `put` gets the prompt and then each step's tokens, and its `end` is called last.
            options: Those that docs/guide/generation.md lists. Any other is an error.
        """
        if inputs is None:
            inputs = options.pop(self._settings.input_name, None)
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise ArgumentError("a streamer needs the methods put and end, as transformers.TextStreamer has")
        given, converted = _options_of(generation_config) | options, converter_like(inputs)
        with self._taking_turn(), _streaming(streamer, converted) as put:
            request = self._begin(inputs, attention_mask, given)
            sequences, logits = self._decode(request, self._length_limit(request, given), put)
        result = converted(self._result(request, sequences))
        if request.options.return_dict_in_generate:
            return Output(result, tuple(map(converted, logits)) or None)
        return result

    @contextlib.contextmanager
    def _taking_turn(self) -> Iterator[None]:
        with self._executor.states.lock:
            # The first lock keeps other threads out, but not a streamer of this thread's own call.
            if self._busy.locked():
                raise ArgumentError("generate was called while it was running; let the first call end")
            with self._busy:
                try:
                    yield
                except ExecutionError:
                    self._empty_cache()  # A NaN that stayed there would spoil later calls, even if masked.
                    raise

    def _begin(self, inputs: Any, attention_mask: Any, given: dict[str, Any]) -> Request:
        """Reads the call, and runs the encoder if there is one."""
        has_encoder = self._settings.is_encoder_decoder
        prompt = given.pop("decoder_input_ids", None) if has_encoder else None
        options = read_options(self._defaults, given)
        if inputs is None and options.bos_token_id is not None:
            inputs = [[options.bos_token_id]]
        tokens = read_tokens(self._settings.input_name, inputs, self._settings)
        # Without a mask, transformers looks for padding only in a decoder's prompt.
        padding = None if has_encoder else options.pad_token_id
        mask = read_mask(attention_mask, tokens, padding, token_array(options.eos_token_id))
        if not has_encoder:
            return Request(tokens, mask, options)
        starts = np.full((len(tokens), 1), self._start_token(options))
        prompt = starts if prompt is None else read_tokens("decoder_input_ids", prompt, self._settings)
        if len(prompt) != len(tokens):
            raise ArgumentError(
                f"decoder_input_ids has {len(prompt)} rows; give one for each of {len(tokens)} inputs"
            )
        if (prompt[:, :1] != starts).all():
            prompt = np.hstack([starts, prompt])
        self._cache.encode(tokens, mask)
        return Request(prompt, np.ones(prompt.shape, bool), options)

    @staticmethod
    def _start_token(options: Options) -> int:
        for token in options.decoder_start_token_id, options.bos_token_id:
            if token is not None:
                return token
        raise ArgumentError("the model has no token for its decoder to start at; pass decoder_start_token_id")

    def _length_limit(self, request: Request, given: dict[str, Any]) -> int:
        """A limit that the call itself sets must fit the cache. A default is cut to fit."""
        length, options = request.prompt.shape[1], request.options
        room, name = self._settings.max_length, "max_new_tokens"
        if options.max_new_tokens is None and options.max_length is not None:
            limit, name = options.max_length, "max_length"
        else:
            limit = length + (options.max_new_tokens or DEFAULT_NEW_TOKENS)
        if limit <= length:
            raise ArgumentError(
                f"the prompt has {length} tokens, and max_length is {limit}; pass max_new_tokens"
            )
        if length >= room or (limit > room and given.get(name) is not None):
            raise ArgumentError(
                f"the prompt and the new tokens come to {limit}, but the generator has room for {room}; "
                f"ask for fewer, or compile it with max_length={limit}"
            )
        return min(limit, room)

    def _decode(
        self, request: Request, limit: int, put: Callable[[np.ndarray], Any]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The sequences, and each step's logits if they are wanted."""
        prompt, mask, options = request
        rows, length = prompt.shape
        sequences, finished = np.pad(prompt, ((0, 0), (0, limit - length))), np.zeros(rows, bool)
        sampler = Sampler(self, options, self._settings.vocabulary, prompt, mask, limit)
        stops, logits = token_array(options.eos_token_id), []
        padding = stops[:1] if options.pad_token_id is None else options.pad_token_id
        put(prompt)
        self._cache.start(prompt, mask)
        while True:
            if options.output_logits:
                logits.append(np.asarray(self["logits"]())[:rows])
            sequences[:, length] = tokens = sampler.next_tokens(sequences[:, :length])
            if finished.any():
                sequences[finished, length] = padding
            put(sequences[:, length])
            finished |= (tokens[:, None] == stops).any(1)
            length += 1
            if length == limit or finished.all():
                return sequences[:, :length], logits
            self._cache.append(tokens)

    def _result(self, request: Request, sequences: np.ndarray) -> np.ndarray:
        return sequences

    def reset(self) -> None:
        """Empty the cache, so that the next prompt is computed from its start."""
        with self._taking_turn():
            self._empty_cache()

    def _empty_cache(self) -> None:
        self._cache.forget()
        super().reset()

    def _contents(self) -> Contents:
        """A file gets no cache, which is large and would tell of the last prompt."""
        return replace(super()._contents(), states={}, generator=self._settings)

    def __reduce__(self) -> Any:
        return type(self)._around, (Program(self._contents()), self._settings)

    @classmethod
    def _around(cls, program: Program, settings: Settings) -> Generator:
        return cls(program._contents(), settings)

    def __repr__(self) -> str:
        return (
            f"<devir.Generator max_length={self._settings.max_length}, max_batch={self._settings.max_batch}>"
        )


def _options_of(config: Any) -> dict[str, Any]:
    if config is None:
        return {}
    if not hasattr(config, "to_diff_dict"):
        raise ArgumentError(
            f"generation_config is a {type(config).__name__}; give a GenerationConfig, or options by name"
        )
    return config.to_diff_dict()


@contextlib.contextmanager
def _streaming(
    streamer: Any, converted: Callable[[np.ndarray], Any]
) -> Iterator[Callable[[np.ndarray], Any]]:
    """The streamer is ended after a failure too, since another thread may be waiting on it."""
    if streamer is None:
        yield lambda tokens: None
        return
    try:
        yield lambda tokens: streamer.put(converted(tokens))
    finally:
        streamer.end()
