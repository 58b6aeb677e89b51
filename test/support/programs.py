"""Seeded random programs, and the comparison of a compiled program with the NumPy reference."""

import math
import random
from dataclasses import dataclass

import numpy as np

import devir
from devir.dialect import reference
from devir.dialect.constants import convert
from devir.dialect.diagnostics import CompileError
from devir.dialect.module import Module
from devir.dialect.symbolic import sizes
from devir.runtime.dtypes import DType

SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 17, 33)
MAX_ELEMENTS = 6000
DTYPES = [DType.float32] * 6 + [DType.int64] * 2 + list(DType)
# In units of the greatest value that went into the result.
TOLERANCES = {DType.float64: 2e-5, DType.float32: 2e-5, DType.float16: 4e-3, DType.bfloat16: 3e-2}


def random_array(rng, shape, dtype):
    """Small multiples of 1/4, on which most arithmetic is exact."""
    values = rng.integers(-8, 9, shape)
    return convert(values / 4 if dtype.is_float else values > 0 if dtype is DType.bool else values, dtype)


def assert_same(actual, expected, tolerance=0.0):
    actual = actual.numpy() if hasattr(actual, "handle") else np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not DType.of(expected.dtype).is_float:
        return np.testing.assert_array_equal(actual, expected)
    actual, expected = convert(actual, DType.float64), convert(expected, DType.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def run(program, *arguments):
    """The results as a list. NumPy arguments are first put on the devices that the program wants."""
    placed = [
        value if wanted.device is None or wanted.device.is_cpu else devir.tensor(value, device=wanted.device)
        for value, wanted in zip(arguments, program.plan.arguments, strict=True)
    ]
    results = program(*placed)
    return list(results) if isinstance(results, tuple) else [results]


@dataclass
class RandomProgram:
    module: Module
    calls: list  # of lists of arguments
    tolerances: list  # one for each result

    def check(self, evaluate):
        for arguments in self.calls:
            expected = reference.evaluate(self.module, *arguments)
            for found, wanted, tolerance in zip(evaluate(*arguments), expected, self.tolerances, strict=True):
                assert_same(found, wanted, tolerance)


def random_program(seed, devices=("cpu",)):
    return _Generator(seed, devices).program()


class _Generator:
    """Tracks each value's rounding error, and gives ops with jumps only values that have none."""

    def __init__(self, seed, devices):
        self.random, self.rng, self.devices = random.Random(seed), np.random.default_rng(seed), devices
        self.builder = devir.Builder()
        self.symbols = [self.builder.size(name, self.random.randint(0, 1), example=6) for name in "mn"]
        self.inputs, self.values, self.error = [], [], {}

    def program(self):
        first = [self.size() for _ in range(self.random.randint(1, 3))]
        self.symbols = [size for size in first if not isinstance(size, int)]
        self.values.append(self.input(first))
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_arithmetic, self.step_view, self.step_view, self.step_reduce]
        for _ in range(self.random.randint(3, 14)):
            x, self.used = self.pick(), []
            try:
                with self.builder.on(self.random.choice([None, None, *self.devices])):
                    result = self.random.choice(steps)(x)
            except CompileError:
                continue  # The op is not defined on this value.
            if result is not None and result.rank <= 6 and sizes.example(result.type.numel) <= MAX_ELEMENTS:
                errors = (self.error.get(value, 0) for value in (x, result, *self.used))
                self.error[result] = max(errors)
                self.values.append(result)
        results = [self.values[-1], *self.random.choices(self.values, k=2)]
        calls = [self.arguments(lengths) for lengths in ((5, 9), (18, 1), (0, 3))]
        return RandomProgram(self.builder.finish(*results), calls, [self.error.get(x, 0) for x in results])

    def arguments(self, lengths):
        def value_of(symbol):
            return max(lengths["mn".index(symbol.name)], symbol.low)

        shapes = [[sizes.substitute(size, value_of) for size in x.shape] for x in self.inputs]
        return [random_array(self.rng, shape, x.dtype) for x, shape in zip(self.inputs, shapes, strict=True)]

    def size(self):
        return self.random.choice([*SIZES, *self.symbols, *self.symbols])

    def input(self, shape, dtype=None):
        dtype, device = dtype or self.random.choice(DTYPES), self.random.choice(self.devices)
        if self.inputs and all(isinstance(size, int) for size in shape) and self.random.random() < 0.5:
            return self.builder.constant(random_array(self.rng, shape, dtype), device=device, name="w")
        self.inputs.append(self.builder.input(f"x{len(self.inputs)}", shape, dtype, device))
        return self.inputs[-1]

    def pick(self):
        return self.random.choice(self.values[-2:] if self.random.random() < 0.7 else self.values)

    def partner(self, x):
        shape = [self.random.choice([size, size, 1]) for size in x.shape[self.random.randint(0, x.rank) :]]
        fitting = [
            y
            for y in self.values
            if all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
        ]
        self.used.append(self.random.choice(fitting) if self.random.random() < 0.6 else self.input(shape))
        return self.used[-1]

    def dim(self, x):
        return self.random.randrange(max(x.rank, 1))

    def rounded(self, result):
        self.error[result] = TOLERANCES.get(result.dtype, 0)
        return result

    def is_exact(self, *values):
        return not any(self.error.get(value) for value in values)

    def narrowed(self, result):
        """Rounding to fewer bits can widen an error that is already there to one unit of the new type."""
        return result if self.is_exact(*self.values, *self.used) else self.rounded(result)

    def step_arithmetic(self, x):
        other = self.partner(x) if self.random.random() < 0.7 else self.random.choice([2, -1.5, True, 0])
        name = self.random.choice(["add", "sub", "mul", "mul_tensor", "maximum", "minimum"])
        return self.narrowed(getattr(x, name)(other))

    def step_function(self, x):
        name = self.random.choice(["neg", "abs", "relu", "tanh", "erf", "sigmoid", "gelu", "atan"])
        return getattr(x, name)() if name in ("neg", "abs", "relu") else self.rounded(getattr(x, name)())

    def step_jump(self, x):
        y = self.partner(x)
        if not self.is_exact(x, y):
            return None
        return self.random.choice(
            [
                lambda: self.builder.where(x < y, x, y),
                lambda: x.eq(y) | (x >= 1),
                lambda: x.cast(self.random.choice(DTYPES)),
                lambda: x // self.builder.where(y.eq(0), 3, y),
                lambda: x % self.builder.where(y.eq(0), 3, y),
                lambda: x.argsort(self.dim(x), descending=self.random.random() < 0.5),
                x.floor,
            ]
        )()

    def step_view(self, x):
        dim, choose = self.dim(x), self.random.choice
        return choose(
            [
                lambda: x.permute(self.random.sample(range(x.rank), x.rank)),
                lambda: x.reshape(*x.shape[:dim], sizes.product(x.shape[dim : dim + 2]), *x.shape[dim + 2 :]),
                lambda: x.reshape(self.random.sample(x.shape, x.rank)),
                lambda: x.slice(dim, choose([None, 1, -2]), choose([None, -1, 4]), choose([1, 1, 2, -1, -3])),
                lambda: x.unsqueeze(dim).broadcast(*x.shape[:dim], self.size(), *x.shape[dim:]),
                lambda: x.pad(dim, choose([0, 1, 5]), choose([0, 2]), choose([0, 1])),
                lambda: x.pad(dim, 3, 2).window(dim, choose([1, 2, 3]), choose([1, 2]), choose([1, 2])),
                lambda: self.builder.concat([x, x.flip(dim), x.slice(dim, 1, None)], dim),
                lambda: x.to(choose(self.devices)),
            ]
        )()

    def step_position(self, x):
        return self.narrowed(x + self.builder.arange(x.shape[-1]) + x.shape[0]) if x.rank else None

    def step_reduce(self, x):
        dims = self.random.sample(range(x.rank), self.random.randint(0, min(x.rank, 2)))
        keepdim = self.random.random() < 0.7
        if self.random.random() < 0.5:
            reduced = self.rounded(x.sum(dims, keepdim))
        else:
            x = x.pad(dims[0], 1, 0) if len(dims) == 1 else x
            if not all(sizes.at_most(1, x.shape[dim]) for dim in dims):
                return None
            reduced = self.random.choice([x.amax, x.amin])(dims, keepdim)
        self.used.append(reduced)
        return self.narrowed(x - reduced) if keepdim and self.random.random() < 0.6 else reduced

    def step_rows(self, x):
        if not self.is_exact(x):
            return None
        name = self.random.choice(["softmax", "layer_norm", "mean", "scan"])
        x = x if name == "scan" else x.cast(DType.float32).tanh() * 4
        return self.rounded(
            x.layer_norm(self.dim(x), eps=0.1) if name == "layer_norm" else getattr(x, name)(self.dim(x))
        )

    def step_product(self, x):
        if x.rank < 2:
            return None
        batch = [self.random.choice([size, 1]) for size in x.shape[:-2]] if self.random.random() < 0.4 else []
        columns = self.random.choice([self.size(), 64, 70])
        if self.random.random() < 0.5:
            return self.rounded(x @ self.input([*batch, x.shape[-1], columns], x.dtype))
        return self.rounded(x @ self.input([*batch, columns, x.shape[-1]], x.dtype).transpose(-1, -2))

    def step_attention(self, x):
        if x.rank < 2 or not self.is_exact(x):
            return None
        x, keys = x.cast(DType.float32).tanh(), self.size()
        batch = [self.random.choice([size, size, 1]) for size in x.shape[:-2]]
        k, v = (self.input([*batch, keys, depth], x.dtype) for depth in (x.shape[-1], self.size()))
        kind = self.random.choice([None, DType.bool, DType.float32])
        mask = kind and self.input([self.random.choice([1, x.shape[-2]]), keys], kind)
        return self.rounded(x.attention(k, v, mask, scale=0.5, causal=self.random.random() < 0.3))

    def step_convolution(self, x):
        if not 3 <= x.rank <= 4 or not isinstance(x.shape[1], int) or x.shape[1] == 0:
            return None
        choose, channels = self.random.choice, x.shape[1]
        groups = choose([1, 1, channels, math.gcd(channels, 2)])
        sides = [choose([1, 2, 3]) for _ in x.shape[2:]]
        weight = self.input([groups * choose([1, 2, 17]), channels // groups, *sides], x.dtype)
        dilation = choose([1, 1, 2])
        return self.rounded(x.convolution(weight, choose([1, 2]), dilation + (3 in sides), dilation, groups))

    def step_index(self, x):
        dim = self.dim(x)
        if not x.rank or not sizes.at_most(1, x.shape[dim]):
            return None
        index = self.input([self.size() for _ in range(self.random.randint(0, 2))], DType.int64)
        index = index % x.shape[dim] - self.random.choice([0, 1])
        picked = x.gather(index, dim=dim, wrap=True)
        if self.random.random() < 0.5:
            return picked
        combine = self.random.choice(["replace", "add", "maximum"])
        return self.narrowed(x.scatter([index], self.input(picked.shape, x.dtype), dim, True, combine))
