"""The choice among resident, streamed and computed on the CPU, against brute force."""

import itertools

import numpy as np
import pytest

from devir.lowering.placement.layers.chain import Chain


def random_case(seed, layers):
    random = np.random.default_rng(seed)
    entries, gpus = random.integers(1, 3, 2)
    shape = (layers, entries, 1 + gpus)
    nbytes = random.integers(10, 100, layers)
    running, fetching, entering = (random.integers(1, most, shape).astype(float) for most in (30, 200, 40))
    running[..., 0] *= 8
    fetching[..., 0] = 0
    fetching[random.random(layers) < 0.2] = np.inf  # state
    unused = random.random(shape[:2]) < 0.1
    running[unused], fetching[unused], entering[unused] = 0, 0, np.inf
    start, finish = random.integers(0, 40, (2, *shape[1:])).astype(float)
    rooms = random.integers(0, nbytes.sum() // gpus, gpus).tolist()
    return Chain(nbytes, running, fetching, entering, start, finish), rooms


def time_of(chain, homes, entry, route):
    first = route[0]
    total = min(chain.start[entry, first], chain.start[entry].min() + chain.entering[0, entry, first])
    for layer, (previous, device) in enumerate(itertools.pairwise((first, *route))):
        at = layer, entry, device
        total += chain.running[at] + (chain.fetching[at] if device != homes[layer] else 0)
        total += chain.entering[at] if device != previous else 0
    return total + chain.finish[entry, route[-1]]


def fits(chain, homes, rooms):
    return all(chain.nbytes[np.equal(homes, gpu)].sum() <= room for gpu, room in enumerate(rooms, 1))


@pytest.mark.parametrize("seed", range(30))
def test_no_homes_and_routes_are_faster(seed):
    chain, rooms = random_case(seed, layers=4)
    entries, choices = range(len(chain.start)), list(itertools.product(range(1 + len(rooms)), repeat=4))
    best = min(
        sum(min(time_of(chain, homes, entry, route) for route in choices) for entry in entries)
        for homes in choices
        if fits(chain, homes, rooms)
    )
    homes = chain.homes(rooms)
    times, routes = chain.route(homes)
    assert fits(chain, homes, rooms)
    assert times.sum() == sum(time_of(chain, homes, entry, routes[:, entry]) for entry in entries) == best


def test_pruning_keeps_to_the_rooms_and_loses_little():
    excess = []
    for seed in range(30):
        chain, rooms = random_case(seed, layers=9)
        pruned, exact = chain.homes(rooms, cells=64), chain.homes(rooms, cells=3**9)
        assert fits(chain, pruned, rooms)
        excess.append(chain.route(pruned)[0].sum() / chain.route(exact)[0].sum() - 1)
    assert min(excess) == 0 and np.mean(excess) < 0.01
