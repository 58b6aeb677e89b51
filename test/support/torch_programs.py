"""Seeded random PyTorch functions, with inputs of mixed dtypes, several sizes and odd strides."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.export import Dim

DTYPES = ["float32"] * 6 + [
    "int64",
    "int64",
    "float64",
    "float16",
    "bfloat16",
    "int32",
    "int8",
    "uint8",
    "bool",
]
SIZES = [1, 2, 3, 4, 8, 17, 40, "m", "m", "m", "n", "n"]
# The first are the example's.
LENGTHS = [{"m": 6, "n": 11}, {"m": 19, "n": 5}, {"m": 3, "n": 34}]
MAX_ELEMENTS = 30_000
# In units of the greatest value in the program.
TOLERANCES = {torch.float64: 2e-5, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# Steps are written in the values x and y, x's dimensions d and e, a number s, a count k and a dtype t.
MOVES = """
    {x}.transpose({d}, {e}); {x}.flatten({d}); {x}.unsqueeze({d}); {x}.flip({d}); {x}.narrow({d}, 1, {k})
    {x}[..., 1::{k}]; {x}[:-1]; {x}.select({d}, -1); {x}.transpose({d}, {e}).reshape({x}.shape)
    {x}.roll({k}, {d}); torch.cat([{x}, {y}], {d}); torch.stack([{x}, {x}.flip({e})], {d})
    {x}.repeat({k}, *[1] * {x}.dim()); {x}.expand({k}, *{x}.shape); F.pad({x}, ({k}, 1), value=1)
    {x}.unfold({d}, {k}, 2); {x}.tril({k} - 2); {x}.index_select({d}, torch.arange({x}.shape[{d}]) // {k})
    {x}.amax({d}); {x}.amin({e}, keepdim=True); {x}.abs(); -{x}; {x}.relu(); torch.maximum({x}, {y})
    {x}.clamp(min={s}); {x}.clone(); {x}.repeat_interleave(2, {d})
"""
# These are exact on exact inputs, but may turn a rounding error into a jump.
JUMPS = """
    {x} < {y}; {x} == {s}; torch.where({x} > 0, {x}, {y}); {x}.masked_fill({y} > 0, {s})
    {x}.abs().to(torch.{t}); {x}.floor(); {x} // 3; {x} % 3; {x}.argmax({d})
    {x}.sort(dim={d}, stable=True)[1]; ({x} > 0).any({d}); ({x} > 0).cumsum({d}); ({x} > 0).sum({d})
    {x}.gather({d}, {x}.argsort(dim={d}, stable=True)); {x}.sign(); {x} + {y}; {x} - {y}; {x} * {y}; {x} * {s}
    {s} - {x}; {x} + {x}.shape[{d}]; {x} * torch.arange({x}.shape[-1])
"""
ROUNDS = """
    {x} + {y}; {x} * {s}; {x} / 3; {x}.tanh(); {x}.sigmoid(); F.gelu({x}); F.silu({x}); {x}.sum({d})
    {x}.sum(); {x}.mean({d}, keepdim=True); {x} - {x}.mean({d}, keepdim=True); {x}.tanh().softmax({d})
    {x}.cumsum({d}); {x}.tanh().log_softmax({d}); F.layer_norm({x}.tanh(), {x}.shape[-1:], eps=0.1)
    {x}.tanh().var({d}, correction=0); {x}.tanh() @ {y}.tanh().mT; {x}.mT.tanh() @ {y}.tanh()
    F.max_pool1d({x}, {k}); F.avg_pool2d({x}, 2, 1, 1)
    F.scaled_dot_product_attention({x}.tanh(), {y}.tanh(), {y}, is_causal={k} == 1)
    F.conv1d({x}, torch.ones(3, {x}.shape[-2], {k}, dtype={x}.dtype), padding=1)
"""


def _steps(text):
    return [step.strip() for line in text.strip().splitlines() for step in line.split(";")]


@dataclass
class TorchProgram:
    source: str
    calls: list  # of tuples of arguments
    dynamic_shapes: tuple
    tolerances: list  # absolute, one for each result

    @property
    def function(self):
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        return scope["function"]


def torch_program(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
    shapes = [
        shape,
        *([rng.choice([size, size, 1]) for size in shape[rng.randint(0, 1) :]] for _ in range(2)),
    ]
    dtypes = [getattr(torch, rng.choice(DTYPES)) for _ in shapes]
    calls = [
        tuple(
            _strided(rng, generator, [lengths.get(size, size) for size in shape], dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        )
        for lengths in LENGTHS
    ]
    scopes = [{"torch": torch, "F": F} | {f"v{at}": x for at, x in enumerate(call)} for call in calls]
    names, errors, lines = ["v0", "v1", "v2"], {}, []
    for _ in range(rng.randint(6, 24)):
        x, y = rng.choice(names[-3:]), rng.choice(names)
        kind = rng.choice([MOVES, JUMPS, ROUNDS])
        d, e = (rng.randrange(max(scopes[0][x].dim(), 1)) for _ in range(2))
        s, k, t = rng.choice([2, -1.5, True, 0, 0.25]), rng.randint(1, 3), rng.choice(DTYPES)
        step = rng.choice(_steps(kind))
        error = max(errors.get(x, 0), errors.get(y, 0) * ("{y}" in step))
        text = step.format(x=x, y=y, d=d, e=e, s=s, k=k, t=t)
        if (kind is JUMPS and error) or not (values := _in_eager(text, scopes)):
            continue
        if kind is ROUNDS or error:
            error = max(error, TOLERANCES.get(values[0].dtype, 0))
        names.append(f"v{len(names)}")
        errors[names[-1]] = error
        lines.append(f"    {names[-1]} = {text}\n")
        for scope, value in zip(scopes, values, strict=True):
            scope[names[-1]] = value
    results = [names[-1], *rng.choices(names, k=2)]
    scale = max(_greatest(scope[name]) for scope in scopes for name in names)
    return TorchProgram(
        f"def function(v0, v1, v2):\n{''.join(lines)}    return {', '.join(results)}\n",
        calls,
        tuple([Dim.AUTO if size in LENGTHS[0] else Dim.STATIC for size in each] for each in shapes),
        [errors.get(name, 0) * max(scale, 1) for name in results],
    )


def _greatest(x):
    return x.double().abs().max().item() if x.is_floating_point() else 0


def _in_eager(text, scopes):
    """The step's value in each call, or None if it is not one that a program should have."""
    try:
        values = [eval(text, scope) for scope in scopes]
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    fits = all(0 < x.numel() <= MAX_ELEMENTS and x.dim() <= 5 and _greatest(x) < 1000 for x in values)
    return values if fits else None


def _strided(rng, generator, shape, dtype):
    """Small multiples of 1/4 that are permuted, spaced and offset in their storage."""
    order, step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 2])
    values = torch.randint(-8, 9, [shape[dim] * step + 1 for dim in order], generator=generator)
    stored = (values / 4 if dtype.is_floating_point else values > 0 if dtype is torch.bool else values).to(
        dtype
    )
    view = stored[(slice(1, None, step),) * len(shape)].permute(
        [order.index(dim) for dim in range(len(shape))]
    )
    return view.contiguous() if rng.random() < 0.3 else view
