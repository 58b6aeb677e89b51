"""The entries of a generator, over one model, one cache and one row of logits for each sequence."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from devir.frontend.generation import sampling
from devir.frontend.generation.cache import full_cache, leading, storage_like, writing_cache


class Decoder:
    """For a model that is only a decoder. `probe` is what it has returned for some tokens."""

    def __init__(self, model: Any, probe: Any, max_batch: int, max_length: int) -> None:
        self.model, self.max_batch, self.max_length = model, max_batch, max_length
        self.parameters = set(inspect.signature(model.forward).parameters)
        # transformers has renamed this argument, and the field of the output with it.
        self.cache_name = "cache" if "cache" in self.parameters else "past_key_values"
        cache = probe.get(self.cache_name)
        cache = getattr(cache, "self_attention_cache", cache)
        self.cache = storage_like(cache, max_batch, max_length, type(model).__name__)
        self.last_logits = torch.zeros(max_batch, probe.logits.shape[-1])

    def prefill(self, tokens: Tensor, positions: Tensor, slots: Tensor, mask: Tensor) -> None:
        """Puts `tokens` into the cache at `slots`. `mask` is as long as the part of the cache to read."""
        cache = writing_cache(self.cache, *mask.shape, slots)  # type: ignore[call-arg]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        self._predict(cache, optional, input_ids=tokens, attention_mask=mask.long())

    def _predict(self, cache: Any, optional: dict[str, Any], **inputs: Any) -> None:
        inputs |= {name: value for name, value in optional.items() if name in self.parameters}
        logits = self.model(**inputs, **{self.cache_name: cache}, use_cache=True, return_dict=True).logits
        self.last_logits.index_copy_(0, torch.arange(logits.shape[0]), logits[:, -1].float())

    def _state(self) -> dict[str, Any]:
        return {"cache": self.cache, "logits": self.last_logits}

    def logits(self) -> Tensor:
        return self.last_logits.clone()

    def choose(self, seen: Tensor, penalty: Tensor, banned: Tensor) -> Tensor:
        return sampling.likeliest(self._scores(seen, penalty, banned))

    def sample(
        self,
        seen: Tensor,
        penalty: Tensor,
        banned: Tensor,
        temperature: Tensor,
        top_k: Tensor,
        top_p: Tensor,
        uniform: Tensor,
    ) -> Tensor:
        return sampling.sampled(self._scores(seen, penalty, banned), temperature, top_k, top_p, uniform)

    def _scores(self, seen: Tensor, penalty: Tensor, banned: Tensor) -> Tensor:
        return sampling.penalized(leading(self.last_logits, seen.shape[0]), seen, penalty, banned)

    def entries(self, chunk: int) -> dict[str, dict[str, Any]]:
        """Gives the model a method for each, so that its submodules keep their paths."""
        # Tracing finds state only through the model.
        self.model.generator_state, entries = self._state(), {}
        for name, (method, examples) in self._examples(chunk).items():
            setattr(self.model, name, method)
            entries[name] = {
                "args": tuple(tensor for tensor, _ in examples),
                "dynamic_shapes": tuple(shape for _, shape in examples),
            }
        return entries

    def _examples(self, chunk: int) -> dict[str, tuple[Any, list[Example]]]:
        rows, vocabulary = self._rows(), self.last_logits.shape[1]
        flags, number = example(torch.bool, rows, vocabulary), example(torch.float32)
        scoring, uniform = [flags, number, flags], example(torch.float64, rows)
        return {
            "prefill": (self.prefill, self._feeding(size("count", chunk, min(chunk, 128)))),
            "choose": (self.choose, scoring),
            "sample": (self.sample, [*scoring, number, number, number, uniform]),
            "logits": (self.logits, []),
        }

    def _rows(self) -> Size:
        return size("batch", self.max_batch, 2)

    def _feeding(self, count: Size) -> list[Example]:
        tokens, span = example(torch.int64, self._rows(), count), size("span", self.max_length, 256)
        return [tokens, tokens, example(torch.int64, count), example(torch.bool, self._rows(), span)]


class EncoderDecoder(Decoder):
    """It also keeps the encoder's result, and the keys and values that each layer makes of it."""

    def __init__(self, model: Any, probe: Any, max_batch: int, max_length: int, source: Tensor) -> None:
        super().__init__(model, probe, max_batch, max_length)
        encoded, cache = probe.encoder_last_hidden_state, probe[self.cache_name].cross_attention_cache
        # Tokens vary in number. Features fill a fixed window.
        self.window = tuple(source.shape[1:]) if source.is_floating_point() else None
        self.source_length = encoded.shape[1] if self.window else max_length
        # With a place to spare, tracing need not ask whether a slice is the whole.
        self.encoded = encoded.new_zeros(max_batch, self.source_length + 1, encoded.shape[2])
        self.cross_cache = storage_like(cache, max_batch, self.source_length + 1, type(model).__name__)

    def encode(self, source: Tensor, source_mask: Tensor) -> None:
        """Of the decoder's work on one token, only its projections of the encoder's result are left."""
        cache: Any = EncoderDecoderCache(DynamicCache(), DynamicCache())
        start = torch.zeros(source.shape[0], 1, dtype=torch.int64)
        source = source.to(self.model.dtype) if self.window else source
        inputs = {"attention_mask": source_mask.long(), "decoder_input_ids": start, self.cache_name: cache}
        encoded = self.model(source, **inputs, use_cache=True, return_dict=True).encoder_last_hidden_state
        rows, length, _ = encoded.shape
        leading(self.encoded, rows).narrow(1, 0, length).copy_(encoded)
        for stored, layer in zip(self.cross_cache, cache.cross_attention_cache.layers, strict=False):
            for target, new in zip(stored or (), (layer.keys, layer.values), strict=False):
                leading(target, rows).narrow(2, 0, length).copy_(new)

    def prefill(  # type: ignore[override]
        self, tokens: Tensor, positions: Tensor, slots: Tensor, mask: Tensor, source_mask: Tensor
    ) -> None:
        (rows, span), length = mask.shape, source_mask.shape[1]
        caches = writing_cache(self.cache, rows, span, slots), full_cache(self.cross_cache, rows, length)
        self._predict(
            EncoderDecoderCache(*caches),
            {"decoder_position_ids": positions, "logits_to_keep": 1},
            decoder_input_ids=tokens,
            encoder_outputs=BaseModelOutput(leading(self.encoded, rows).narrow(1, 0, length)),
            attention_mask=source_mask.long(),
        )

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"encoded": self.encoded, "cross_cache": self.cross_cache}

    def _examples(self, chunk: int) -> dict[str, tuple[Any, list[Example]]]:
        source = (
            example(torch.float32, self._rows(), *self.window) if self.window else self._source(torch.int64)
        )
        return {"encode": (self.encode, [source, self._source(torch.bool)]), **super()._examples(chunk)}

    def _feeding(self, count: Size) -> list[Example]:
        return [*super()._feeding(count), self._source(torch.bool)]

    def _source(self, dtype: torch.dtype) -> Example:
        length = self.source_length if self.window else size("source", self.source_length, 64)
        return example(dtype, self._rows(), length)


# A fixed size, or a symbol with a typical value.
Size = int | tuple[Any, int]
# A tensor, and its symbolic sizes as torch.export takes them.
Example = tuple[Tensor, dict[int, Any] | None]


def size(name: str, most: int, typical: int) -> Size:
    return 1 if most == 1 else (Dim(name, min=1, max=most), min(typical, most))


def example(dtype: torch.dtype, *sizes: Size) -> Example:
    symbols = {axis: each[0] for axis, each in enumerate(sizes) if isinstance(each, tuple)}
    shape = [each[1] if isinstance(each, tuple) else each for each in sizes]
    return torch.zeros(shape, dtype=dtype), symbols or None
