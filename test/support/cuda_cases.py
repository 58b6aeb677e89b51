"""Programs that between them take every path of the CUDA back end."""

import functools
from dataclasses import dataclass

import numpy as np

import devir
from devir.runtime.dtypes import DType

from support.programs import random_array

GPU = "cuda:0"


def build(function, *shapes, dtype="float32"):
    """A module in which everything is on the GPU. A shape may come paired with a dtype of its own."""
    builder = devir.Builder()
    with builder.on(GPU):
        inputs = [builder.input(f"x{at}", *_typed(shape, dtype), GPU) for at, shape in enumerate(shapes)]
        results = function(*inputs)
        return builder.finish(*(results if isinstance(results, tuple) else [results]))


def _typed(shape, dtype):
    return shape if shape and isinstance(shape[0], tuple) else (shape, dtype)


@dataclass(frozen=True)
class Case:
    """`lengths` are the values of the sizes m and n in each call."""

    function: object
    shapes: tuple
    dtype: str
    lengths: tuple

    @functools.cached_property
    def module(self):
        return build(self.function, *self.shapes, dtype=self.dtype)

    @functools.cached_property
    def program(self):
        return devir.compile(self.module)

    def calls(self):
        rng = np.random.default_rng(0)
        for lengths in self.lengths:
            known = dict(zip("mn", lengths, strict=False))
            typed = [_typed(shape, self.dtype) for shape in self.shapes]
            yield [
                random_array(rng, [known.get(size, size) for size in shape], DType.of(dtype))
                for shape, dtype in typed
            ]


def case(function, *shapes, dtype="float32", lengths=((),)):
    return Case(function, shapes, dtype, lengths)


ROWS = (0, 4), (3, 0), (1, 1), (70, 3), (9, 8), (5, 130), (3, 516), (2, 4099), (1, 40000)
COLUMNS = tuple(pair[::-1] for pair in ROWS)
MN = ("m", "n")

CASES = {
    "pointwise": case(lambda x, y: (x * 0.5 + y).gelu(), (33, 64), (64,)),
    "pointwise with a tail": case(lambda x: x * 3, (1027,), dtype="float16"),
    "pointwise of any size": case(lambda x, y: x * y, MN, ("n",), lengths=ROWS),
    "bytes": case(lambda x, y: x + y, ("m",), ("m",), dtype="uint8", lengths=[(15,), (16,), (5000,)]),
    "mixed widths": case(lambda x, y: (x * y > 0, x.cast("bfloat16")), (40, 8), ((40, 8), "int16")),
    "float64": case(lambda x: x.exp() + x.abs().pow(x), (6, 10), dtype="float64"),
    "misaligned slices": case(lambda x: x[:, 1:33] + x[:, 4:36] + x[:, :64:2] + x.flip(1)[:, :32], (5, 64)),
    "concat": case(lambda x, y: x.builder.concat([x, -y, y[:, :3], x[:, :5]], 1), (7, 8), (7, 16)),
    "heads": case(lambda x: x.permute(1, 0, 2).reshape(x.shape[1], 96), (3, "m", 32), lengths=[(5,)]),
    "transpose": case(lambda x, y: x.T + y, (100, 37), (37, 100)),
    "transpose of any size": case(lambda x: x.T, MN, lengths=[(36, 70), (33, 17), (0, 2)]),
    "embedding": case(lambda table, at: table.gather(at, wrap=True), (9, 48), ((5, 7), "int64")),
    "gather along rows": case(lambda x, at: x.gather(at, dim=1, wrap=True), (5, 9), ((24,), "int32")),
    "softmax of short rows": case(lambda x: x.softmax(-1), (100, 6)),
    "softmax by a warp": case(lambda x: x.softmax(-1), (13, 384)),
    "softmax by a block": case(lambda x: x.softmax(-1), (5, 4100)),
    "softmax in parts": case(lambda x: x.softmax(-1), (4, 40000)),
    "softmax of any size": case(lambda x: x.softmax(-1), MN, lengths=ROWS),
    "softmax of columns": case(lambda x: x.softmax(0), (300, 44)),
    "layer norm": case(lambda x, y: x.layer_norm() * y, ("m", 768), (768,), lengths=[(1,), (19,)]),
    "layer norm in bfloat16": case(lambda x: x.layer_norm(), (9, 1024), dtype="bfloat16"),
    "column sums of any size": case(lambda x: x.sum(0), MN, lengths=COLUMNS),
    "column sums in parts": case(lambda x: x.sum(0), (3000, 12), dtype="int8"),
    "column norms in parts": case(lambda x: x.layer_norm(1), (2, 2100, 6)),
    "channel statistics": case(lambda x: x - x.mean((0, 2), keepdim=True), (6, 5, 52)),
    "full sum": case(lambda x: x.sum(), (301, 333), dtype="float64"),
    "full sum of any size": case(lambda x: x.sum(), MN, dtype="int64", lengths=ROWS),
    "extremes": case(lambda x, y: (x.amax(1), y.amin(1)), (7, 1000), ((300, 3), "bool"), dtype="int16"),
    "product of one element": case(lambda x: x.prod(1), (5, 1)),
    "scan of any size": case(lambda x: x.scan(1), MN, lengths=ROWS),
    "scan of columns": case(lambda x: (x.scan(0, "maximum"), x.scan(0)), (700, 3), dtype="int16"),
    "sort of any size": case(lambda x: x.argsort(1, descending=True), MN, lengths=ROWS[:-1]),
    "sort of columns": case(lambda x: x.argsort(0), (45, 19), dtype="bfloat16"),
    "scatter": case(
        lambda x, at, new: tuple(x.scatter([at], new, 0, True, how) for how in ("replace", "add")),
        (9, "n"),
        (("m",), "int64"),
        MN,
        dtype="int8",
        lengths=ROWS[:-1] + COLUMNS[-3:-1],
    ),
    "convolution": case(lambda x, w: x.convolution(w, padding=1), (2, 4, 6, 8), (3, 4, 3, 3)),
    "integer matmul": case(lambda a, b: a @ b, (2, 9, 33), (33, 20), dtype="int8"),
}
