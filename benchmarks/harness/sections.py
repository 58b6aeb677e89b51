"""The measurements. Each takes a workload's name and gives a row of cells."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness import BUILD, ceilings, machine, tasks
from harness.engines import at
from harness.results import Cell, Row, mismatch
from harness.worker import Failure, Worker, environment
from harness.workloads import PRECISIONS, WORKLOADS, quality

LAYERS = (3, 30)


def interleaved(row: Row, rounds: int) -> Iterator[str]:
    """The engines still running, in each round. The order turns, so that drift favours none."""
    engines = list(row)
    for number in range(rounds):
        first = number % len(engines)
        yield from (engine for engine in engines[first:] + engines[:first] if not row[engine].failure)


@contextlib.contextmanager
def noting_failure(cell: Cell) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        cell.failure = str(failure)


class Bench:
    def __init__(self, threads: int, rounds: int, seconds: float) -> None:
        self.threads, self.rounds, self.seconds = threads, rounds, seconds
        self._workers: dict[str, Worker] = {}
        # The workload that each worker has, with the process that has it.
        self._chosen: dict[str, object] = {}
        self._expected: dict[str, np.ndarray] = {}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def latency(self, name: str, engines: Sequence[str]) -> Row:
        row = self._prepared(name, engines)
        try:
            work = self._ask("eager", name, tasks.work)
        except Failure as failure:
            return {engine: Cell(failure=cell.failure or f"eager: {failure}") for engine, cell in row.items()}
        with self._watching(row):
            self._race(row, "seconds")
            flop_rate = ceilings.flop_rate(self.threads)
            bandwidth = ceilings.bandwidth(self.threads, work["bytes"])
        for cell in row.values():
            cell.add(flop_rate=flop_rate, bandwidth=bandwidth, **work)
        return row

    def precision(self, name: str, engines: Sequence[str]) -> Row:
        row = self._scored(name, engines, error=quality.relative_error)
        self._on_each(row, lambda engine: self._ask(engine, name, tasks.prepare))
        with self._watching(row):
            self._race(row, "seconds")
        return row

    def generation(self, name: str, engines: Sequence[str]) -> Row:
        if WORKLOADS[name].task:
            row = self._scored(name, engines, divergence=quality.divergence)
        else:
            row = {engine: Cell() for engine in engines}
            self._on_each(row, lambda engine: self._weigh(engine, name, row[engine]))
        with self._watching(row):
            for engine in interleaved(row, self.rounds):
                with noting_failure(row[engine]):
                    row[engine].add(**self._workers[engine].ask(tasks.generation_turn, alone=True))
        return row

    def symbolic(self, name: str, engines: Sequence[str]) -> Row:
        row = self._prepared(name, [*engines, "symbolic"])
        with self._watching(row):
            self._race(row, "seconds")
        return row

    def busy(self, name: str, engines: Sequence[str]) -> Row:
        row = self._prepared(name, engines)
        # A median would leave out the calls that were preempted.
        with self._watching(row):
            self._race(row, "seconds", "mean")
            with machine.every_core_busy():
                self._race(row, "busy", "mean")
        return row

    def compile(self, name: str, engines: Sequence[str]) -> Row:
        row = {engine: Cell() for engine in engines}
        with self._watching(row):
            for engine, cell in row.items():
                with noting_failure(cell), self._cold_worker(engine) as worker:
                    worker.ask(tasks.choose, engine, name, self.threads)
                    seconds, output = worker.ask(tasks.compile_cold)
                    self._check(name, output)
                    cell.add(seconds=seconds)
        return row

    def depth(self, name: str, engines: Sequence[str]) -> Row:
        row = {f"{layers} layers": Cell() for layers in LAYERS}
        with self._watching(row):
            for layers, cell in zip(LAYERS, row.values(), strict=True):
                with noting_failure(cell), self._cold_worker("devir", DEVIR_CACHE_SIZE=0) as worker:
                    cell.add(**worker.ask(tasks.compile_layers, layers, self.threads))
        return row

    def saved(self, name: str, engines: Sequence[str]) -> Row:
        row, paths = {engine: Cell() for engine in engines}, {}
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            np.savez(f"{folder}/inputs.npz", *WORKLOADS[name].inputs())
            for engine, cell in row.items():
                with noting_failure(cell):
                    paths[engine] = self._ask(engine, name, tasks.file)
                    self._start_saved(engine, name, paths[engine], folder)  # to fill the page cache
            with self._watching(row):
                for engine in interleaved(row, self.rounds):
                    with noting_failure(row[engine]):
                        row[engine].add(**self._start_saved(engine, name, paths[engine], folder))
        return row

    def _start_saved(self, engine: str, name: str, path: str, folder: str) -> dict[str, float]:
        files = [f"{folder}/inputs.npz", f"{folder}/output.npy"]
        command = [sys.executable, "-m", "harness.saved", engine, path, str(self.threads), *files]
        start = time.monotonic()
        done = subprocess.run(command, env=environment(), capture_output=True, text=True)
        if done.returncode:
            raise Failure(done.stderr.strip().rpartition("\n")[2] or f"ended with status {done.returncode}")
        self._check(name, np.load(files[1]))
        ready, peak = done.stdout.split()
        return {"seconds": float(ready) - start, "bytes": int(peak)}

    def _prepared(self, name: str, engines: Sequence[str]) -> Row:
        row = {engine: Cell() for engine in engines}
        outputs = self._on_each(row, lambda engine: self._ask(engine, name, tasks.prepare))
        for engine, output in outputs.items():
            with noting_failure(row[engine]):
                self._check(name, output)
        return row

    def _scored(self, name: str, engines: Sequence[str], **measures: Callable[..., float]) -> Row:
        """A row with the size of each engine's file, and with how far its answers are from eager's."""
        try:
            samples = self._ask("eager", name, tasks.samples)
            expected = self._ask("eager", name, tasks.answers, samples)
        except Failure as failure:
            return {engine: Cell(failure=f"eager: {failure}") for engine in engines}
        row = {engine: Cell() for engine in engines}
        measures["agreement"] = WORKLOADS[name].task.agreement

        def score(engine: str) -> None:
            answers = self._ask(engine, name, tasks.answers, samples)
            if answers.shape != expected.shape or not np.isfinite(answers).all():
                raise Failure("its answers have the wrong shape, or are not finite")
            row[engine].add(
                **{quantity: measure(answers, expected) for quantity, measure in measures.items()}
            )
            self._weigh(engine, name, row[engine])

        self._on_each(row, score)
        return row

    def _weigh(self, engine: str, name: str, cell: Cell) -> None:
        folder = Path(self._ask(engine, name, tasks.file)).parent
        cell.add(bytes=sum(path.stat().st_size for path in folder.iterdir()))
        self._ask(engine, name, tasks.drop_model)

    def _on_each(self, row: Row, step: Callable[[str], Any]) -> dict[str, Any]:
        """Take an untimed step for the engines still running, side by side. The slowest start first."""
        results = {}

        def take(engine: str) -> None:
            with noting_failure(row[engine]):
                results[engine] = step(engine)

        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            list(pool.map(take, sorted(interleaved(row, 1), key=lambda engine: engine != "inductor")))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return results

    def _check(self, name: str, output: np.ndarray) -> None:
        if name not in self._expected:
            self._expected[name] = self._ask("eager", name, tasks.prepare)
        if reason := mismatch(output, self._expected[name]):
            raise Failure(reason)

    def _race(self, row: Row, quantity: str, statistic: str = "median") -> None:
        for engine in interleaved(row, self.rounds):
            with noting_failure(row[engine]):
                turn = self._workers[engine].ask(tasks.turn, self.seconds, alone=True)
                row[engine].add(**{quantity: getattr(turn, statistic)})

    @contextlib.contextmanager
    def _watching(self, row: Row) -> Iterator[None]:
        before = machine.load()
        yield
        if (load := max(before, machine.load())) > machine.IDLE_LIMIT:
            print(f"warning: the machine is not idle; other work takes {load:.1f} cores", file=sys.stderr)
            for cell in row.values():
                cell.disturbed = True

    def _ask(self, engine: str, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if engine not in self._workers:
            self._workers[engine] = self._worker(engine, BUILD)
        worker = self._workers[engine]
        if self._chosen.get(engine) != (name, worker.process):
            worker.ask(tasks.choose, engine, name, self.threads)
            self._chosen[engine] = name, worker.process
        return worker.ask(function, *arguments)

    @contextlib.contextmanager
    def _cold_worker(self, engine: str, **variables: object) -> Iterator[Worker]:
        # Inductor keeps precompiled headers under TMPDIR, wherever its cache is.
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty,
            contextlib.closing(self._worker(engine, empty, TMPDIR=empty, **variables)) as worker,
        ):
            yield worker

    def _worker(self, engine: str, caches: object, **variables: object) -> Worker:
        variables |= {
            "OMP_NUM_THREADS": self.threads,
            "MKL_NUM_THREADS": self.threads,
            "DEVIR_CACHE_DIR": f"{caches}/devir",
            "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
        }
        return Worker(BUILD / "logs" / f"{engine}.log", variables)


@dataclass(frozen=True)
class Section:
    measure: Callable[[Bench, str, Sequence[str]], Row]
    # Unless others are asked for.
    workloads: tuple[str, ...]
    # None stands for all.
    engines: tuple[str, ...] | None = None
    accepts: Callable[[str], bool] = lambda name: True


def _can_vary(name: str) -> bool:
    # torch.export fixes a size whose example is 1.
    return bool(WORKLOADS[name].varying) and name != "mlp-1"


def _is_one_call(name: str) -> bool:
    return WORKLOADS[name].kind != "generation"


def _has_task(name: str) -> bool:
    return _is_one_call(name) and WORKLOADS[name].task is not None


def _has_task_in_bf16(name: str) -> bool:
    """OpenVINO emulates bfloat16 on a CPU that lacks it, and that would be no fair race."""
    return _has_task(name) and machine.has_bfloat16()


_MODELS = ("minilm-128", "distilgpt2", "resnet-50")
_SCORED = (*_MODELS, "vit-base")
_GENERATORS = tuple(at(engine, precision) for precision in PRECISIONS for engine in ("devir", "llama.cpp"))
SECTIONS = {
    "latency": Section(Bench.latency, tuple(WORKLOADS), accepts=_is_one_call),
    "bf16": Section(Bench.precision, _SCORED, ("devir", "devir:bf16", "openvino:bf16"), _has_task_in_bf16),
    "int8": Section(
        Bench.precision, _SCORED, ("devir", "devir:int8", "openvino:int8", "onnxruntime:int8"), _has_task
    ),
    "generation": Section(Bench.generation, ("smollm2",), _GENERATORS, lambda name: not _is_one_call(name)),
    "symbolic": Section(Bench.symbolic, ("mlp-64", "minilm-37", "distilgpt2"), ("devir",), _can_vary),
    "busy": Section(Bench.busy, ("mlp-64", "minilm-37"), accepts=_is_one_call),
    "compile": Section(Bench.compile, (*_MODELS, "smollm2"), ("devir", "inductor")),
    "depth": Section(Bench.depth, ("minilm-37",), ("devir",), lambda name: name == "minilm-37"),
    "saved": Section(Bench.saved, (*_MODELS, "smollm2"), ("devir", "onnxruntime")),
}


def select(words: Sequence[str]) -> list[tuple[str, str]]:
    """Sections with workloads. A word names a section, a workload, the start of some, or a kind of them."""
    named = []
    for word in (word for word in words if word not in SECTIONS):
        matches = [name for name, each in WORKLOADS.items() if name.startswith(word) or word == each.kind]
        if word in WORKLOADS:
            matches = [word]
        if not matches:
            raise ValueError(f"unknown name '{word}'; use some of {', '.join([*SECTIONS, *WORKLOADS])}")
        named += matches
    sections = [name for name in SECTIONS if name in words] or (
        ["latency", "generation"] if words else SECTIONS
    )
    return [
        (section, name)
        for section in sections
        for name in dict.fromkeys(named or SECTIONS[section].workloads)
        if SECTIONS[section].accepts(name)
    ]
