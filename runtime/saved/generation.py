"""What a generator knows of its model, beyond the compiled entries."""

from __future__ import annotations

from devir.runtime.plan.records import record


@record("whisper")
class Whisper:
    window: tuple[int, int]  # the bins and frames of the features that the encoder takes
    encoded_length: int
    max_length: int  # the decoder's own limit
    languages: dict[str, int]  # the token for each spelling
    tasks: dict[str, int]
    language: str | None
    task: str | None
    forced: tuple[int | None, ...]  # what follows the start token when there is no language and no task
    no_timestamps: int | None


@record("generator")
class Settings:
    model_name: str  # where its tokenizer is to be found
    max_length: int
    max_batch: int
    chunk: int  # the most tokens of a row that one call of `prefill` takes
    vocabulary: int
    input_name: str  # Hugging Face's name for the first argument of `generate`
    is_encoder_decoder: bool
    defaults: str  # the generation config, as JSON
    whisper: Whisper | None = None
