"""The options of `generate`, under Hugging Face's names and with its defaults."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from devir.runtime.errors import ArgumentError

# These say how Hugging Face computes a result, or they tune a method that is off, so they change nothing.
_WITHOUT_EFFECT = {
    *(
        "use_cache",
        "cache_config",
        "max_cache_len",
        "compile_config",
        "disable_compile",
        "prefill_chunk_size",
    ),
    *("early_stopping", "length_penalty", "renormalize_logits", "transformers_version", "_from_model_config"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
}
# Options that devir lacks, with the values that turn them off. None turns any option off.
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences", "typical_p"], (1,)),
    **dict.fromkeys(["guidance_scale", "encoder_repetition_penalty"], (1,)),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"], (0,)),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "min_p"], (0,)),
    **dict.fromkeys(["output_attentions", "output_hidden_states", "output_scores"], (False,)),
    **dict.fromkeys(["remove_invalid_values", "token_healing", "low_memory", "return_timestamps"], (False,)),
    "cache_implementation": ("dynamic", "static", "hybrid", "sliding_window", "offloaded"),
}


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _are_tokens(value: Any) -> bool:
    return isinstance(value, list | tuple | range) and all(map(_is_count, value))


def _option(default: Any, wanted: str, accepts: Callable[[Any], bool]) -> Any:
    return dataclasses.field(default=default, metadata={"wanted": wanted, "accepts": accepts})


_FLAG = "True or False", lambda value: value in (True, False)
_COUNT = "an integer of 0 or more", _is_count
_POSITIVE = "an integer of 1 or more", lambda value: _is_count(value) and value > 0
_TOKENS = "a token or a list of tokens", lambda value: _is_count(value) or _are_tokens(value)


@dataclasses.dataclass(frozen=True)
class Options:
    max_length: int | None = _option(None, *_POSITIVE)
    max_new_tokens: int | None = _option(None, *_POSITIVE)
    min_length: int = _option(0, *_COUNT)
    min_new_tokens: int | None = _option(None, *_COUNT)
    do_sample: bool = _option(False, *_FLAG)
    seed: int | None = _option(None, *_COUNT)
    temperature: float = _option(1.0, "a number of 0 or more", _is_number)
    top_k: int = _option(0, *_COUNT)
    top_p: float = _option(1.0, "a number from 0 to 1", lambda value: _is_number(value) and value <= 1)
    repetition_penalty: float = _option(
        1.0, "a number above 0", lambda value: _is_number(value) and value > 0
    )
    no_repeat_ngram_size: int = _option(0, *_COUNT)
    suppress_tokens: int | tuple[int, ...] = _option((), *_TOKENS)
    begin_suppress_tokens: int | tuple[int, ...] = _option((), *_TOKENS)
    forced_bos_token_id: int | None = _option(None, *_COUNT)
    forced_eos_token_id: int | tuple[int, ...] | None = _option(None, *_TOKENS)
    bos_token_id: int | None = _option(None, *_COUNT)
    eos_token_id: int | tuple[int, ...] = _option((), *_TOKENS)
    pad_token_id: int | None = _option(None, "an integer", lambda value: isinstance(value, numbers.Integral))
    decoder_start_token_id: int | None = _option(None, *_COUNT)
    return_dict_in_generate: bool = _option(False, *_FLAG)
    output_logits: bool = _option(False, *_FLAG)


_FIELDS = {field.name: field.metadata for field in dataclasses.fields(Options)}


def read_options(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """`given` overrides the generation config, whose values are the `defaults`. None turns an option off."""
    chosen = {}
    for name, value in {"top_k": 50, **defaults, **given}.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None or name in _WITHOUT_EFFECT or value in _OFF.get(name, ()):
            continue
        if name not in _FIELDS:
            raise _lacking(name, value, is_given=name in given)
        if not _FIELDS[name]["accepts"](value):
            raise ArgumentError(f"{name}={value!r} is not valid; give {_FIELDS[name]['wanted']}")
        chosen[name] = value
    options = Options(**chosen)
    if options.do_sample and not options.temperature:
        raise ArgumentError(
            "temperature=0 cannot be sampled at; for the likeliest tokens, pass do_sample=False"
        )
    return options


def _lacking(name: str, value: Any, is_given: bool) -> ArgumentError:
    if not is_given:
        return ArgumentError(
            f"the model's generation config has {name}={value!r}, which devir does not support; "
            f"pass {name}={_OFF.get(name, (None,))[0]!r} to generate without it"
        )
    if name in _OFF:
        return ArgumentError(f"generate does not support {name}={value!r}; pass {name}={_OFF[name][0]!r}")
    near = difflib.get_close_matches(name, _FIELDS, cutoff=0.85)
    advice = f"did you mean {near[0]}?" if near else f"it takes {', '.join(_FIELDS)}"
    return ArgumentError(f"generate has no option '{name}'; {advice}")
