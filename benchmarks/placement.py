"""Compares placement with simpler rules and with brute force, and times it as programs grow.

python benchmarks/placement.py [--largest 100000]
"""

from __future__ import annotations

import argparse
import itertools
import random
import statistics
import time

import numpy as np

from devir.dialect.mlir import func
from devir.dialect.module import Module
from devir.dialect.parse.reader import parse
from devir.lowering.framework.manager import run_passes
from devir.lowering.framework.passes import Pass
from devir.lowering.passes.place.assign_devices import AssignDevices
from devir.lowering.passes.place.elide_device_copies import ElideDeviceCopies
from devir.lowering.passes.place.insert_device_copies import InsertDeviceCopies
from devir.lowering.placement.flow import sites_of
from devir.lowering.placement.solver.problem import Problem
from devir.lowering.placement.solver.propagation import propagate
from devir.lowering.placement.solver.workload import Workload
from devir.runtime.device import CPU

TWO, THREE = ("cpu", "cuda:0"), ("cpu", "cuda:0", "cuda:1")
WIDTHS = (16, 256, 1024, 4096)


def network(ops: int, devices: tuple[str, ...], pinned: float, seed: int = 0) -> str:
    """A chain of products, activations and skip connections. The share `pinned` has a stated device."""
    rng = random.Random(seed)

    def tensor(rows: int, width: int, device: str | None = None) -> str:
        return f"tensor<{rows}x{width}xf32" + (f', #devir.device<"{device}">>' if device else ">")

    values, lines = [("%x", 256, tensor(32, 256, devices[-1]))], []
    while len(lines) < ops:
        name, (last, width, last_type) = f"%{len(values)}", values[-1]
        skips = [value for value in values[-12:-1] if value[1] == width]
        op, operands, roll = "relu", [(last, last_type)], rng.random()
        if roll < 0.3:
            depth, width = width, rng.choice(WIDTHS)
            op, weight = "matmul", (f"%w{len(values)}", tensor(depth, width))
            lines.append(f'{weight[0]} = "devir.weight"() {{key = "w{len(values)}"}} : () -> {weight[1]}')
            operands.append(weight)
        elif roll < 0.7 and skips:
            op = "add"
            operands.append(rng.choice(skips)[::2])
        result = tensor(32, width, rng.choice(devices) if rng.random() < pinned else None)
        names, types = (", ".join(column) for column in zip(*operands, strict=True))
        lines.append(f'{name} = "devir.{op}"({names}) : ({types}) -> {result}')
        values.append((name, width, result))
    last, width, last_type = values[-1]
    result = tensor(32, width, "cpu")
    lines += [f'%r = "devir.copy"({last}) : ({last_type}) -> {result}', f"return %r : {result}"]
    return "\n".join([f"func.func @main(%x: {values[0][2]}) -> {result} {{", *lines, "}"])


class Propagate(Pass):
    def run_on(self, function: func.FuncOp, module: Module) -> None:
        for site, device in propagate(sites_of(function), CPU).items():
            site.place(device)


def megabytes(text: str, *passes: Pass) -> float:
    """What is copied after `passes`, counting each operand that is still on another device than its op."""
    module = parse(text)
    run_passes(module, passes)
    with module.editing():
        sites = sites_of(module.entry())
        nbytes = Workload(module.entry(), sites).nbytes
    crossing = (source for site in sites for source in site.inputs if source.device != site.device)
    return sum(nbytes[source] for source in crossing if source.name != "devir.weight") / 1e6


def compare_bytes() -> None:
    print("MB copied in 2,000 ops\ndevices  pinned  every boundary  propagation  minimum cut")
    repair = (InsertDeviceCopies(), ElideDeviceCopies())
    for devices, pinned in itertools.product((TWO, THREE), (0.02, 0.1, 0.3)):
        text = network(2000, devices, pinned)
        naive, greedy = megabytes(text, Propagate()), megabytes(text, Propagate(), *repair)
        best = megabytes(text, AssignDevices(), *repair)
        print(f"{len(devices):7}  {pinned:6.0%}  {naive:14.1f}  {greedy:11.1f}  {best:11.1f}")


def compare_with_brute_force(trials: int = 500, free: int = 8, fixed: int = 12) -> None:
    print(f"\nBytes over brute force, {trials} random graphs of {free} open and {fixed} pinned ops")
    print("devices  optimal  mean excess  worst excess")
    count = free + fixed
    for devices in (2, 3, 4):
        rng, excess = random.Random(devices), []
        choices = np.indices([devices] * free, np.uint8).reshape(free, -1)
        for _ in range(trials):
            is_free = rng.sample([True] * free + [False] * fixed, count)
            later = [range(op + 1, count) for op in range(count)]
            readers = [rng.sample(ops, min(rng.randint(1, 3), len(ops))) for ops in later]
            sizes, start = rng.choices(range(1, 100), k=count), rng.choices(range(devices), k=count)
            problem = Problem(is_free, readers, [[0] * devices] * count, [[n] * devices for n in sizes])
            found = problem.cost(problem.solve(start, range(devices)))

            labels = np.tile(np.array(start, np.uint8)[:, None], choices.shape[1])
            labels[is_free] = choices
            places = [np.bitwise_or.reduce(1 << labels[[op, *readers[op]]]) for op in range(count)]
            least = (np.array(sizes) @ (np.bitwise_count(places) - 1)).min()
            excess.append((found - least) / max(least, 1))
        optimal = excess.count(0) / trials
        print(f"{devices:7}  {optimal:7.1%}  {statistics.mean(excess):11.2%}  {max(excess):12.1%}")


def time_growth(largest: int) -> None:
    print("\nSeconds of CPU time\n    ops  devices  objective  assign  insert  elide  total")
    run_passes(parse(network(100, TWO, 0.3)), [AssignDevices()])  # imports the solver
    cases = ((TWO, AssignDevices("bytes")), (TWO, AssignDevices("time")), (THREE, AssignDevices("bytes")))
    for ops in (size for size in (1_000, 10_000, 100_000) if size <= largest):
        for devices, assign in cases:
            module, seconds = parse(network(ops, devices, 0.02)), []
            for step in assign, InsertDeviceCopies(), ElideDeviceCopies():
                start = time.process_time()
                run_passes(module, [step])
                seconds.append(time.process_time() - start)
            parts = (f"{part:6.2f}" for part in (*seconds, sum(seconds)))
            print(f"{ops:7}  {len(devices):7}  {assign.objective:>9}", *parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=int, default=100_000, help="the most ops to time")
    largest = parser.parse_args().largest
    compare_bytes()
    compare_with_brute_force()
    time_growth(largest)
