"""From a Hugging Face model to what `devir.compile` takes, and to the settings of its generator."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from devir.frontend.generation.entries import Decoder, EncoderDecoder
from devir.frontend.generation.model import check_generates, use_traceable_attention, working_copy
from devir.frontend.generation.whisper import whisper_settings
from devir.frontend.origins import raised_at, refusal
from devir.runtime.errors import Error
from devir.runtime.saved.generation import Settings

DEFAULT_MAX_LENGTH = 2048
# It bounds the memory that a prompt needs, and is long enough for products to run at full speed.
MAX_CHUNK = 512


def prepare(model: Any, max_length: int | None, max_batch: int) -> tuple[Any, dict[str, Any], Settings]:
    """A copy of the model with a method for each entry, the entries' examples, and the settings."""
    check_generates(model)
    whisper, has_encoder = whisper_settings(model), model.config.is_encoder_decoder
    if not whisper and model.main_input_name != "input_ids":
        raise refusal(
            f"{type(model).__name__} takes {model.main_input_name}, but a generator takes only tokens"
        )
    if max_length is None:
        config = model.config.get_text_config(decoder=True)
        own = whisper.max_length if whisper else getattr(config, "max_position_embeddings", None)
        max_length = own if own and 1 < own < DEFAULT_MAX_LENGTH else DEFAULT_MAX_LENGTH
    chunk = min(MAX_CHUNK, max_length)
    with _trying(model):
        copy, tokens = working_copy(model, max_length), torch.arange(3, 3 + min(3, max_length))[None]
        source = torch.ones(1, *whisper.window, dtype=model.dtype) if whisper else tokens
        inputs = {"decoder_input_ids": tokens} if has_encoder else {}
        probe = copy(source, **inputs, use_cache=True, return_dict=True)
        use_traceable_attention(copy)
        kind = functools.partial(EncoderDecoder, source=source) if has_encoder else Decoder
        _check_agreement(kind(copy, probe, 1, max_length), source, tokens, probe)
        decoder = kind(copy, probe, max_batch, max_length)
    settings = Settings(
        model.name_or_path,
        max_length,
        max_batch,
        chunk,
        probe.logits.shape[-1],
        model.main_input_name,
        has_encoder,
        _defaults(model.generation_config),
        whisper,
    )
    return copy, decoder.entries(chunk), settings


@contextlib.contextmanager
def _trying(model: Any) -> Iterator[None]:
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except Error:
        raise
    except Exception as error:
        message = f"{type(model).__name__} does not run with a cache of a fixed size"
        raise refusal(f"{message}: {type(error).__name__}: {error}", raised_at(error)) from error


def _check_agreement(decoder: Decoder, source: torch.Tensor, tokens: torch.Tensor, probe: Any) -> None:
    """A model may assume that its newest key is the cache's last. It would then be wrong without failing."""
    slots, expected, source_mask = torch.arange(tokens.shape[1]), probe.logits[0, -1], []
    if isinstance(decoder, EncoderDecoder):
        source_mask = [torch.ones(probe.encoder_last_hidden_state.shape[:2], dtype=torch.bool)]
        decoder.encode(source, *source_mask)
    for part in slots.split(len(slots) - 1):
        mask = torch.arange(decoder.max_length)[None] <= part[-1]
        decoder.prefill(tokens[:, part], part[None], part, mask, *source_mask)
    error = (decoder.last_logits[0] - expected).norm() / expected.float().norm()
    if error > max(1e-3, 16 * torch.finfo(decoder.model.dtype).eps):
        raise refusal(
            f"{type(decoder.model).__name__} gives other logits with a cache of a fixed size than with its "
            f"own (they differ by {error:.1%}); its attention must be causal, and use transformers' masks"
        )


def _defaults(config: transformers.GenerationConfig) -> str:
    """Keys that transformers itself does not know are no options, and its `generate` ignores them."""
    known = vars(transformers.GenerationConfig())
    return json.dumps(
        {name: value for name, value in config.to_diff_dict().items() if name in known}, default=repr
    )
