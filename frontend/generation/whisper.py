"""What Whisper's own `generate` reads from its model."""

from __future__ import annotations

from typing import Any

import transformers

from devir.frontend.origins import refusal
from devir.runtime.saved.generation import Whisper

# Each turns on a part of that method which a generator lacks.
_LACKING = ("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold", "return_timestamps")


def whisper_settings(model: Any) -> Whisper | None:
    """None for a model that has the common `generate`."""
    if type(model).generate is transformers.GenerationMixin.generate:
        return None
    from transformers.models.whisper.generation_whisper import TO_LANGUAGE_CODE, WhisperGenerationMixin

    if type(model).generate is not WhisperGenerationMixin.generate:
        raise refusal(
            f"{type(model).__name__} has a generate method of its own, which a generator cannot follow"
        )
    config, options = model.config, vars(model.generation_config)
    for name in filter(options.get, _LACKING):
        raise refusal(
            f"the model's generation config has {name}, which devir does not support; set it to None"
        )
    tokens = options.get("lang_to_id") or {}
    codes = {token.strip("<|>"): number for token, number in tokens.items()}
    names = {name: codes[code] for name, code in TO_LANGUAGE_CODE.items() if code in codes}
    forced = options.get("forced_decoder_ids") or getattr(config, "forced_decoder_ids", None) or []
    if [place for place, _ in forced] != list(range(1, len(forced) + 1)):
        raise refusal(f"forced_decoder_ids={forced} must fill the places from 1 on, without a gap")
    encoder = model.get_encoder()
    stride = encoder.conv1.stride[0] * encoder.conv2.stride[0]
    return Whisper(
        window=(config.num_mel_bins, stride * config.max_source_positions),
        encoded_length=config.max_source_positions,
        max_length=config.max_target_positions,
        languages=codes | names | tokens,
        tasks=options.get("task_to_id") or {},
        language=options.get("language"),
        task=options.get("task"),
        forced=tuple(token for _, token in forced),
        no_timestamps=options.get("no_timestamps_token_id"),
    )
