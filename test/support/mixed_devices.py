"""Programs that span devices, and NumPy's answers."""

import dataclasses
import functools

import numpy as np

import devir
from devir.runtime.program import Program
from devir.runtime.saved.format import Contents

from support.products import compile_with

WIDTH = 8
WEIGHTS = np.random.default_rng(0).normal(size=(8, WIDTH, WIDTH)).astype(np.float32) / 2


def data(rows=3, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, WIDTH)).astype(np.float32)


@functools.cache
def _layers(source, places, target):
    b = devir.Builder()
    x = b.input("x", ("rows", WIDTH), device=source)
    for weight, place in zip(WEIGHTS, places, strict=False):
        with b.on(place):
            x = (x @ b.constant(weight)).tanh()
    return compile_with(b.finish(x.to(target)), "cublas")


def layers(source, places, target):
    """A library's product and a tanh at each place. Each program is new, though it is compiled once."""
    return rebuilt(_layers(source, tuple(places), target))


def layers_reference(x, count):
    return functools.reduce(lambda x, weight: np.tanh(x @ weight), WEIGHTS[:count], x)


def rebuilt(program, **changes):
    """The program with other fields in its plan."""
    entries = (dataclasses.replace(program.plan, **changes),)
    return Program(Contents(dataclasses.replace(program._contents().executable, entries=entries)))


@functools.cache
def lookup():
    """Looks `i` up on cuda:1, and the outcome on the CPU."""
    b = devir.Builder()
    i = b.input("i", ("n",), "int64", device="cpu")
    with b.on("cuda:1"):
        found = b.constant(np.array([2, 0, 9])).gather(i)
    with b.on("cpu"):
        return devir.compile(b.finish(b.constant(np.array([10, 11, 12])).gather(found)))


def assert_close(got, expected):
    np.testing.assert_allclose(np.asarray(got), expected, rtol=1e-5, atol=1e-5)
