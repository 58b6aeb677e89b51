"""Random programs with random devices, and ways to look at a placed one."""

import random

import numpy as np

from devir.dialect.builders.builder import Builder
from devir.dialect.diagnostics import module_path_of
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.placement.flow import COPY, sites_of

TWO, THREE = ("cpu", "cuda:0"), ("cpu", "cuda:0", "cuda:1")


def random_program(seed, devices, steps, stated=0.4, width=4, moves=True):
    """A module and its arguments. Matrices have a symbolic number of rows, and sizes that differ widely."""
    rng, data, b = random.Random(seed), np.random.default_rng(seed), Builder()
    rows = b.size("rows", min=1, example=rng.choice([2, 500]))

    def somewhere():
        return rng.choice(devices) if rng.random() < stated else None

    def weight(*shape):
        return b.constant(data.normal(size=shape).astype("float32") / shape[0], device=somewhere(), name="w")

    def sibling(x):
        return rng.choice([y for y in values if y.shape == x.shape])

    values = [
        b.input(name, (rows, width), device=device) for name, device in zip("xyz", devices, strict=False)
    ]
    scale = b.input("scale", (), device="cpu")
    recipes = [
        lambda x: x.tanh(),
        lambda x: x + sibling(x),
        lambda x: x - sibling(x),
        lambda x: x * scale,
        lambda x: x @ weight(x.shape[1], rng.choice([1, width, 8 * width])),
        lambda x: x.narrow(1, 0, max(x.shape[1] // 4, 1)),
        lambda x: x.cast(rng.choice(["float16", "float64"])).cast("float32"),
        lambda x: x.sum(1, keepdim=True).broadcast(rows, width),
    ]
    if moves:
        recipes += [
            lambda x: x.to(rng.choice(devices)),
            lambda x: x.to(rng.choice(devices)).flip(0).narrow(1, 0, 1),
            lambda x: x + b.full(x.shape, 0.5).to(rng.choice(devices)),
            lambda x: x + b.arange(x.shape[1], "float32"),
        ]
    for _ in range(steps):
        with b.on(somewhere()):
            values.append(rng.choice(recipes)(rng.choice(values[-5:])))
    results = [value.to(rng.choice(devices)) for value in values[-2:]]
    arguments = [data.normal(size=(3, width)).astype("float32") for _ in devices]
    return b.finish(*results, *(values[-3:-2] if moves else ())), [*arguments, np.array(1.5, "float32")]


def after(module, passes):
    module = module.clone()
    run_passes(module, passes, [verify_each])
    return module


def sites(module):
    with module.editing():
        return sites_of(module.entry())


def copies(module):
    """Each copy's source and destination."""
    return [(str(site.inputs[0].device), str(site.device)) for site in sites(module) if site.name == COPY]


def placed(module, name):
    """The submodule and device of each op called `name`."""
    found = [site for site in sites(module) if site.name == f"devir.{name}"]
    return [(module_path_of(site.value.location), str(site.device)) for site in found]
