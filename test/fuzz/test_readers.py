"""Whatever a reader is given, it answers with a result or with a `devir.Error`."""

import contextlib
import functools
import io
import json
import os
import random
import re
import resource
import subprocess
import sys

import numpy as np
import pytest

import devir
from devir.commands._arrays import read_arrays
from devir.dialect.parse import reader
from devir.dialect.symbolic import parse, sizes
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.framework.options import parse_pipeline
from devir.lowering.pipeline import pipeline
from devir.lowering.placement_phase import placement_passes
from devir.runtime.device import Device
from devir.runtime.units import parse_bytes

from support.programs import random_program
from support.saved_programs import lookup, rewrite

SEEDS = range(int(os.environ.get("DEVIR_TEST_PROGRAMS", "60")) // 20)
TOKEN = re.compile(r'[%@#!]?[\w.]+|"[^"\n]*"|\s+|.')
NUMBERS = ["0", "1", "2", "-1", "7", "128", "4294967296", "9223372036854775807", "9" * 30]
ODD_TEXT = ["", "\0", "é", "٣", "²", "\ud800", "{", "}", "(", ")", '"', "'", ",", "=", "-", "9" * 5000]


def count_refused(read, inputs):
    refused = 0
    for given in inputs:
        try:
            read(given)
        except devir.Error as error:
            assert str(error) and "internal error" not in str(error), given
            refused += 1
        except Exception as error:
            error.add_note(f"given {given if isinstance(given, str) and given.isascii() else ascii(given)}")
            raise
    return refused


def garbled(rng, text):
    tokens = TOKEN.findall(text)
    for _ in range(rng.randint(1, 2)):
        tokens[rng.randrange(len(tokens))] = rng.choice(rng.choice([tokens, NUMBERS, ODD_TEXT]))
    return "".join(tokens)


def edited(rng, text):
    """IR that is likely still to parse: a token is replaced by one of its kind, or a line is moved."""
    if rng.random() < 0.2:
        lines = text.split("\n")
        line = lines.pop(rng.randrange(len(lines)))
        lines.insert(rng.randrange(len(lines)), rng.choice([line, ""]))
        return "\n".join(lines)
    kind = rng.choice(
        [r"%\w+", r"%\w+", r'"devir[\w.]+"', r"(?<== )\d+", r"(?<=arith\.)\w+", r'(?<== )"[^"]*"']
    )
    found = list(re.finditer(kind, text))
    if not found:
        return text
    old = rng.choice(found)
    new = rng.choice(NUMBERS) if old[0].isdigit() else rng.choice(found)[0]
    return text[: old.start()] + new + text[old.end() :]


def stages(seed):
    """The text of a random program as it is built, fused and lowered."""
    module = random_program(seed, ("cpu", "cuda:0") if seed % 2 else ("cpu",)).module
    texts = [str(module)]
    for step in pipeline(module, placement_passes()):
        run_passes(module, [step])
        if step.name == "fuse":
            texts.append(str(module))
    return [*texts, str(module)], module.weights


@pytest.mark.parametrize("seed", SEEDS)
def test_ir_that_was_edited_by_hand(seed):
    rng = random.Random(seed)
    (built, fused, lowered), weights = stages(seed)
    host, brace, kernels = lowered.partition("\n  }\n")

    def lower(text, first=()):
        """Machine code is left out where the passes wrote its IR themselves."""
        module = reader.parse(text)
        module.weights = weights
        with module.editing():
            run_passes(module, first or pipeline(module, placement_passes()), [verify_each])

    def compile_lowered(text):
        module = reader.parse(text)
        module.weights = weights
        devir.compile(module)

    with devir.emulate_cuda(count=1):
        refused = count_refused(lower, (edited(rng, built) for _ in range(10)))
        as_fused = functools.partial(lower, first=parse_pipeline("builtin.module(lower-to-host,plan-memory)"))
        refused += count_refused(as_fused, (edited(rng, fused) for _ in range(15)))
        refused += count_refused(compile_lowered, (edited(rng, host) + brace + kernels for _ in range(15)))
    assert refused > 5


def parse_size(text):
    with contextlib.suppress(ValueError):
        return parse.parse_size(text, lambda name: sizes.Symbol(name).expr)
    raise devir.Error(text or "empty")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("read", "text"),
    [
        (
            parse_pipeline,
            "builtin.module(func.func(cse),resolve-default-device{ordinal=1},canonicalize{top-down=true})",
        ),
        (parse_pipeline, "builtin.module(assign-devices{objective=time},pin-devices{device=cuda:0})"),
        (Device.of, "cuda:1"),
        (parse_bytes, "15 GiB"),
        (parse_size, "max(2 * n - 1, 0) // min(m, 3) + n * -m"),
    ],
)
def test_options(read, text, seed):
    rng = random.Random(seed)
    with reader.new_context():
        read(text)
        assert count_refused(read, (garbled(rng, text) for _ in range(150))) > 30


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_array_files(save, seed, tmp_path):
    rng, whole = random.Random(seed), io.BytesIO()
    save(whole, np.ones((2, 3), np.float32))
    text = whole.getvalue().decode("latin-1")

    def read(damaged):
        (tmp_path / "x").write_bytes(damaged.encode("latin-1", "replace"))
        read_arrays(str(tmp_path / "x"))

    assert count_refused(read, (garbled(rng, text) for _ in range(60))) > 10


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


@pytest.mark.parametrize("seed", SEEDS)
def test_saved_programs_whose_checksum_was_mended(seed, tmp_path):
    """They are only loaded. A file holds native code, so no check could make it safe to run."""
    rng, path = random.Random(seed), tmp_path / "program.devir"
    devir.compile(lookup()).save(path)
    whole = path.read_bytes()

    def load(number):
        def change(manifest):
            found = list(places(manifest))
            (tree, key), (other, other_key) = rng.choice(found), rng.choice(found)
            odd = rng.choice([None, -1, 0, 10**6, 2**70, "", "cuda:3", [], {}, 1.5, True])
            tree[key] = rng.choice([odd, json.loads(json.dumps(other[other_key]))])

        path.write_bytes(whole)
        rewrite(path, change)
        devir.load(path)

    assert count_refused(load, range(100)) > 50


PAST_THE_LIMITS = """
import devir

def function(result, body, argument="%x: tensor<?xf32>"):
    return f"func.func @main({argument}) -> {result} {{\\n{body}\\nreturn %r : {result}\\n}}"

huge, deep = "tensor<100000000000xf32>", "tensor<" + "1x" * 65 + "f32>"
power = "*".join(f"(a{at} + 1)" for at in range(40))
for text in [
    function(huge, f'%r = "devir.constant"() {{value = dense<1.0> : {huge}}} : () -> {huge}'),
    function("tensor<9999999999x9999999999xf32>", "", "%r: tensor<9999999999x9999999999xf32>"),
    function(deep, "", f"%r: {deep}"),
    function("tensor<?xf32>", "", f'%r: tensor<?xf32> {{devir.sizes = ["{power}"]}}'),
    "module attributes {a.b = " + "[" * 1_000_000 + "]" * 1_000_000 + "} {}",
    "module {" * 100_000 + "}" * 100_000,
]:
    try:
        devir.compile(text)
    except devir.Error:
        print("refused")
"""


def test_what_is_past_the_limits_is_refused_in_little_memory():
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    done = subprocess.run(
        [sys.executable, "-c", PAST_THE_LIMITS], preexec_fn=cap, capture_output=True, text=True
    )
    assert done.stdout.split() == ["refused"] * 6, done.stderr
