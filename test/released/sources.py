"""The programs that each release saves, and that every later one must run."""

import collections
import dataclasses

import numpy as np
import torch

import devir
from devir.dialect.parse.reader import parse

Pair = collections.namedtuple("Pair", ["low", "high"])
ROWS = torch.export.Dim("rows", min=1, max=16)


@dataclasses.dataclass
class Output:
    scores: torch.Tensor
    absent: torch.Tensor | None = None


torch.export.register_dataclass(Output, serialized_type_name="released.sources.Output")


def ramp(*shape):
    """Values that need no random generator, whose sequence may change."""
    return ((torch.arange(int(np.prod(shape))) * 7 % 13 - 6) / 8).reshape(shape)


def ramped(model):
    for parameter in model.parameters():
        parameter.data = ramp(*parameter.shape).to(parameter.dtype) / 4
    return model.eval()


def compiled(*args, **options):
    return devir.compile(*args, target="x86-64-v2", **options)


class Encoder(torch.nn.Module):
    """A lookup that can fail, products, a softmax and a norm."""

    def __init__(self, width=16):
        super().__init__()
        self.table = torch.nn.Embedding(20, width)
        self.first, self.second = torch.nn.Linear(width, width), torch.nn.Linear(width, width)
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, ids):
        x = self.first(self.table(ids)).tanh()
        return self.norm(self.second((x @ x.T).softmax(-1) @ x))


def encoder(width=16, **options):
    return compiled(
        ramped(Encoder(width)), (torch.tensor([1, 2, 3]),), dynamic_shapes=({0: ROWS},), **options
    )


class Cache(torch.nn.Module):
    """State that starts from values, and state that is updated in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", ramp(80))
        self.register_buffer("rows", torch.zeros(4, 80))

    def forward(self, x, at):
        self.rows.index_copy_(0, at, x[None])
        return self.total.add_(x) + self.rows.sum(0)


def cache(**options):
    """It is saved after one call."""
    example = ramp(80), torch.tensor([1])
    program = compiled(Cache(), example, **options)
    program(*example)
    return program


class Entries(Cache):
    def recall(self):
        return self.total + self.rows.sum(0)


def entries(**options):
    examples = {"forward": {"args": (ramp(80), torch.tensor([1]))}, "recall": {}}
    return compiled(Entries(), entries=examples, **options)


def write_input(x, y):
    x[1] = y
    y.mul_(2)
    return x.sum(0)


def layout_decides(x):
    flat = x.reshape(-1)
    flat.add_(1)
    return x * 2


def nested(x, pair, *, scale=2.0, dtype=torch.float64):
    y = x * scale + pair["bias"][0]
    return {
        "pair": Pair(y.amin(0), y.amax(0)),
        "list": [y.to(dtype), None, 3, "text", 0.5],
        "class": Output(y),
    }


def by_value(x, factor):
    return (x.cuda() * factor).cpu()


def half_product(x, y):
    return x @ y, (x[:, :0] @ y[:0])


def scalars():
    text = """
    func.func @main(%x: tensor<?xi32>, %n: i64, %f: f64, %flag: i1) -> (index, i64, f64, i1) {
      %size = "devir.dim"(%x) {dim = 0} : (tensor<?xi32>) -> index
      %twice = arith.addi %n, %n : i64
      %square = arith.mulf %f, %f : f64
      return %size, %twice, %square, %flag : index, i64, f64, i1
    }"""
    return compiled(text, threads=1)


def tally_module():
    text = """
    !t = tensor<2xf32, #devir.device<"cpu">>
    func.func @main(%x: !t {devir.name = "x"}, %sum: !t {devir.state}) -> (!t {devir.writes = 1}, !t) {
      %new = "devir.add"(%sum, %x) : (!t, !t) -> !t
      %scaled = call @scaled(%new) : (!t) -> !t
      return %new, %scaled : !t, !t
    }
    func.func @scaled(%x: !t) -> !t {
      %factor = arith.constant 3.0 : f64
      %0 = "devir.mul_tensor"(%x, %factor) : (!t, f64) -> !t
      return %0 : !t
    }"""
    return parse(text, "tally.mlir")


def on_gpu():
    """Its argument and its result are on a GPU."""
    b = devir.Builder()
    x = b.input("x", ("n", 4), device="cuda:1")
    return compiled(b.finish((x @ x.T).exp().sum(1).scan(0).to("cuda:1")))


def no_result():
    return compiled("func.func @main(%x: tensor<2xf32>) { return }")


PROGRAMS = {
    "cpu": encoder,
    "cuda": lambda: encoder(device="cuda:0"),
    "two-gpus": lambda: encoder(device="cuda:0", device_map={"second": "cuda:1", "norm": "cpu"}),
    "budget": lambda: encoder(64, device="cuda:0", memory_budget={"cuda:0": 40_000}),
    "on-gpu": on_gpu,
    "by-value": lambda: compiled(by_value, (ramp(3), torch.tensor(2.0))),
    "half": lambda: compiled(half_product, (ramp(3, 8).half(), ramp(8, 2).half()), device="cuda:0"),
    "state": cache,
    "state-cuda": lambda: cache(device="cuda:0"),
    "written": lambda: compiled(write_input, (ramp(2, 3), ramp(3))),
    "written-cuda": lambda: compiled(write_input, (ramp(2, 3), ramp(3)), device="cuda:0"),
    "layout": lambda: compiled(layout_decides, (ramp(2, 3),)),
    "nested": lambda: compiled(nested, (ramp(2, 3), {"bias": [ramp(3)]})),
    "scalars": scalars,
    "no-result": no_result,
    # From version 2 on.
    "entries": entries,
    "entries-cuda": lambda: entries(device="cuda:0"),
    "int8": lambda: encoder(64, quantize="int8"),
}
