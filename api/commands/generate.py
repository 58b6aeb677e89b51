"""Generate text with a Hugging Face model or a saved generator.

The text goes to standard output as it comes, and the speed to standard error.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import devir
from devir import progress
from devir.commands._program import add_compile_arguments, compile_options, note_emulation, refuse_settled
from devir.files.kinds import kind_of
from devir.runtime.errors import ArgumentError, Error, NotInstalledError, install_hint

DEFAULT_NEW_TOKENS = 256
_SAMPLING = {"temperature": float, "top_k": int, "top_p": float}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="MODEL", help="a Hugging Face model's name or folder, or a .devir file"
    )
    parser.add_argument("prompt", metavar="PROMPT", help="a user's message, or the text to continue")
    parser.add_argument("--raw", action="store_true", help="do not apply the tokenizer's chat template")
    parser.add_argument("--tokenizer", metavar="NAME", help="a name or a folder (default: the model's)")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help=f"(default: {DEFAULT_NEW_TOKENS})")
    parser.add_argument(
        "--do-sample",
        action=argparse.BooleanOptionalAction,
        help="(default: as the model says, or on with --temperature, --top-k or --top-p)",
    )
    for name, kind in (_SAMPLING | {"repetition_penalty": float, "seed": int}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")
    parser.add_argument("--max-length", type=int, metavar="N", help="the cache's room (default: up to 2048)")
    parser.add_argument("-o", "--output", metavar="FILE", help="also save the generator as a .devir file")
    add_compile_arguments(parser)


def run(options: argparse.Namespace) -> None:
    generator = _load(options) if os.path.isfile(options.file) or options.file.endswith(".devir") else None
    name = options.tokenizer or (generator._settings.model_name if generator else options.file)
    if not name:
        raise ArgumentError(f"'{options.file}' does not name its tokenizer; give --tokenizer")
    transformers = _transformers()
    with _loading(f"the tokenizer '{name}'"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    generator = generator or _compile(options, transformers)
    if options.output:
        generator.save(options.output)
    if tokenizer.chat_template and not options.raw:
        chat = [{"role": "user", "content": options.prompt}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]
    else:
        tokens = tokenizer(options.prompt)["input_ids"]
    streamer = _Timed(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    generator.generate(
        [tokens] if tokens else None,
        attention_mask=[[1] * len(tokens)] if tokens else None,
        streamer=streamer,
        **_generate_options(options, generator, len(tokens)),
    )
    note_emulation()
    print(streamer.summary(len(tokens)), file=sys.stderr)


def _generate_options(options: argparse.Namespace, generator: devir.Generator, length: int) -> dict[str, Any]:
    names = *_SAMPLING, "repetition_penalty", "seed", "do_sample", "max_new_tokens"
    given = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    if given.keys() & _SAMPLING:
        given.setdefault("do_sample", given.get("temperature") != 0)
    room = generator._settings.max_length - max(1, 1 if generator._settings.is_encoder_decoder else length)
    return {"max_new_tokens": max(1, min(DEFAULT_NEW_TOKENS, room)), **given}


def _load(options: argparse.Namespace) -> devir.Generator:
    refuse_settled(options, [*compile_options(options), "max_length"])
    loaded = devir.load(options.file, threads=options.threads) if kind_of(options.file) == "saved" else None
    if not isinstance(loaded, devir.Generator):
        raise ArgumentError(
            f"'{options.file}' is not a generator; make one with devir generate MODEL PROMPT -o FILE"
        )
    return loaded


def _compile(options: argparse.Namespace, transformers: Any) -> devir.Generator:
    with _loading(f"the model '{options.file}'"):
        has_encoder = transformers.AutoConfig.from_pretrained(options.file).is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
        model = auto.from_pretrained(options.file)
    with progress.showing(sys.stderr):
        return devir.compile_generator(
            model, options.max_length, threads=options.threads, **compile_options(options)
        )


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise NotInstalledError(f"devir generate needs transformers; {install_hint('generate')}") from None
    return transformers


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise Error(f"cannot load {what}: {str(error).strip()}") from None


class _Timed:
    """A streamer that notes when the prompt and each token came."""

    def __init__(self, streamer: Any) -> None:
        self.end, self._put = streamer.end, streamer.put
        self._times = [time.perf_counter()]

    def put(self, tokens: Any) -> None:
        self._times.append(time.perf_counter())
        self._put(tokens)

    def summary(self, prompt_length: int) -> str:
        start, _, first, *later = self._times
        text = f"{prompt_length} tokens of prompt in {first - start:.2f} s"
        if not later:
            return text
        return (
            f"{text}; {1 + len(later)} new tokens at {len(later) / (later[-1] - first):.1f} tokens a second"
        )
