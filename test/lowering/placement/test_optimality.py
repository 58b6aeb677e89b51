import itertools
import random
import subprocess
import sys

import numpy as np
import pytest

from devir.dialect.builders.builder import Builder
from devir.lowering.passes.place.assign_devices import AssignDevices
from devir.lowering.placement.flow import CREATIONS
from devir.lowering.placement.solver.cost_model import CostModel
from devir.lowering.placement.solver.min_cut import source_side
from devir.lowering.placement.solver.problem import Problem
from devir.lowering.placement.solver.workload import Workload
from devir.lowering.placement_phase import placement_passes
from devir.runtime.device import Device

from support.placed_programs import THREE, TWO, after, copies, placed, random_program, sites


def found_and_best(module, objective, devices):
    """The cost of the pass's choice, and the least of all choices, each counted from the definition."""
    tensors, model = sites(module), CostModel()
    with module.editing():
        workload = Workload(module.entry(), tensors)
    work = {site: workload.work(site) for site in tensors}

    def cost(where):
        reads = ((source, where[site]) for site in tensors for source in site.inputs)
        moves = {(source, to) for source, to in reads if source.name not in CREATIONS and where[source] != to}
        if objective == "bytes":
            return sum(workload.nbytes[source] for source, _ in moves), len(moves)
        moving = sum(model.copy_time(workload.nbytes[source], to) for source, to in moves)
        return (moving + sum(model.run_time(work[site], where[site]) for site in tensors if work[site]),)

    free = [site for site in tensors if site.device is None and site.name not in CREATIONS]
    stated = {site: site.device for site in tensors}
    choices = itertools.product(map(Device.of, devices), repeat=len(free))
    best = min(cost(stated | dict(zip(free, choice, strict=True))) for choice in choices)
    result = sites(after(module, [AssignDevices(objective)]))
    return cost({site: new.device for site, new in zip(tensors, result, strict=True)}), best


@pytest.mark.parametrize("objective", ["bytes", "time"])
@pytest.mark.parametrize("seed", range(40))
def test_two_devices_equal_brute_force(seed, objective):
    module, _ = random_program(seed, TWO, steps=8, stated=0.3, width=[4, 64][seed % 2], moves=False)
    found, best = found_and_best(module, objective, TWO)
    assert found == best


@pytest.mark.parametrize("objective", ["bytes", "time"])
def test_three_devices_come_close_to_brute_force(objective):
    modules = (random_program(seed, THREE, steps=5, stated=0.3, moves=False)[0] for seed in range(15))
    for module in modules:
        found, best = found_and_best(module, objective, THREE)
        assert best[0] <= found[0] <= 1.1 * best[0]


@pytest.mark.parametrize("bits", [3, 31, 45, 100])
def test_costs_of_any_size_are_exact(bits):
    rng, count = random.Random(bits), 9
    for _ in range(25):
        # Costs that differ only in their lowest bits catch any rounding.
        running, moving = (
            [[(rng.randrange(3) << bits) + rng.randrange(4) for _ in range(2)] for _ in range(count)]
            for _ in range(2)
        )
        readers = [[user for user in range(op + 1, count) if rng.random() < 0.3] for op in range(count)]
        free, start = [rng.random() < 0.7 for _ in range(count)], rng.choices(range(2), k=count)
        problem = Problem(free, readers, running, moving)
        options = [range(2) if is_free else [label] for is_free, label in zip(free, start, strict=True)]
        best = min(problem.cost(np.array(labels)) for labels in itertools.product(*options))
        assert problem.cost(problem.solve(start, range(2))) == best


def test_the_cut_closest_to_the_source_is_chosen():
    tails, heads = np.array([0, 2, 3, 4]), np.array([2, 3, 4, 1])
    side = source_side(5, tails, heads, np.array([2**40 + 1, 2**40, 2**40, 2**41]))
    assert side.tolist() == [True, False, True, False, False]


@pytest.mark.parametrize(("example", "device"), [(2, "cuda:0"), (10**15, "cpu")])
def test_symbolic_sizes_count_at_their_examples(example, device):
    b = Builder()
    x = b.input("x", (b.size("rows", example=example), 1), device="cpu")
    y = b.input("y", (1, 100), device="cuda:0")
    module = after(b.finish((x + y).sum().to("cpu")), placement_passes())
    assert placed(module, "add") == [("", device)]


def test_a_value_with_many_readers_is_paid_for_once():
    b = Builder()
    x, y = b.input("x", (100,), device="cpu"), b.input("y", (60,), device="cuda:0")
    sums = [b.concat([x, part]).sum().to("cuda:0") for part in (y, b.input("z", (60,), device="cuda:0"))]
    assert copies(after(b.finish(*sums), placement_passes())) == [("cpu", "cuda:0")]


def test_the_solver_is_imported_only_for_a_real_choice():
    script = """
import sys
from devir.dialect.builders.builder import Builder
from devir.lowering.framework.manager import run_passes
from devir.lowering.placement_phase import placement_passes

for options in {}, {"device": "cuda"}, {"device": "auto"}, {"device": "auto", "devices": ["cpu", "cuda"]}:
    b = Builder()
    run_passes(b.finish(b.input("x", (4,)).tanh()), placement_passes(**options))
    print("scipy" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["False", "False", "False", "True"]
