"""Each kernel obeys the schedule that is written for it."""

import re

import numpy as np
import pytest

import devir
from devir.dialect import reference
from devir.dialect.module import Module
from devir.dialect.parse import reader
from devir.lowering import pipeline
from devir.lowering.framework.manager import run_passes
from devir.lowering.passes.host.lower_to_host import LowerToHost
from devir.runtime.dtypes import DType

from support.programs import assert_same, random_array, run


@pytest.fixture(autouse=True)
def gpu():
    with devir.emulate_cuda(count=1):
        yield


def data(*shape):
    return random_array(np.random.default_rng(0), shape, DType.float32)


def lowered(text, weights):
    module = Module(reader.parse(text).mlir, weights)
    run_passes(module, [LowerToHost()])
    return module


def convolved(groups):
    weight = data(20, 20 // groups, 3, 3)
    return lambda b, x: x.reshape(1, 20, 10, 13).convolution(b.constant(weight), padding=1, groups=groups)


def multiplied(b, x):
    return x @ b.constant(data(130, 200))


@pytest.mark.parametrize(
    ("device", "build", "name", "value"),
    [
        ("cpu", lambda b, x: x * x[0], "vector_width", 2),
        ("cpu", lambda b, x: x * x[0], "vector_loop", '"outer0"'),
        ("cpu", lambda b, x: x * x[0], "vector_loop", '"inner"'),
        ("cpu", lambda b, x: x * x[0], "nontemporal", "true"),
        ("cpu", lambda b, x: x.softmax(), "reduction1_width", 2),
        ("cpu", lambda b, x: x.softmax(), "vector_loop", '"outer0"'),
        ("cpu", multiplied, "tile_rows", 3),
        ("cpu", multiplied, "panels_per_group", 3),
        ("cpu", multiplied, "chunks_per_panel", 7),
        ("cpu", lambda b, x: x.attention(x, x), "tile_rows", 1),
        ("cpu", convolved(groups=1), "tiles_per_block", 5),
        ("cpu", convolved(groups=20), "pixels", 3),
        ("cpu", lambda b, x: x.argsort(), "kernel", '"heap_sort"'),
        ("cuda:0", lambda b, x: x * x, "vector_width", 1),
        ("cuda:0", lambda b, x: -x.T, "tile", 4),
        ("cuda:0", lambda b, x: x.softmax(), "team", 256),
        ("cuda:0", lambda b, x: x.softmax(), "parts", 3),
        ("cuda:0", lambda b, x: x.sum(0), "team", 128),
        ("cuda:0", lambda b, x: x.scan(0), "team", 64),
        ("cuda:0", lambda b, x: x.argsort(), "team", 2),
    ],
)
def test_an_edited_schedule_changes_the_code_and_not_the_result(device, build, name, value):
    b, x = devir.Builder(), data(20, 130)
    with b.on(device):
        module = b.finish(build(b, b.input("x", x.shape, device=device)))
    (expected,) = reference.evaluate(module, x)
    passes = pipeline.after_placement()
    run_passes(module, passes[: passes.index(LowerToHost())])
    text = re.sub(rf"(?<=devir.schedule = {{)[^}}]*\b{name} = [^}}]*", f"{name} = {value}", str(module))
    edited = lowered(text, module.weights)
    assert str(edited) != str(lowered(str(module), module.weights))
    assert_same(run(devir.compile(edited), x)[0], expected, 1e-5)
