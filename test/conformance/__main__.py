"""Runs PyTorch's OpInfo database through devir.compile. It goes on where the last run stopped."""

import argparse
import fnmatch
import gc
import logging
import os
import sys
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
from tqdm import tqdm

from conformance import outcomes, report
from conformance.cases import DTYPES, ENTRIES, supports
from conformance.check import check
from conformance.outcomes import FAILURES, STATUSES, Outcome
from conformance.worker import Died, Worker

ROOT = Path(__file__).parents[2]
DEVICES = ("cpu", "cuda")


def options():
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    add = parser.add_argument
    add("entries", nargs="*", help="names or patterns such as 'linalg.*', which are run afresh")
    add("--device", choices=DEVICES, default="cpu", help="cuda is emulated")
    add("--dynamic", action="store_true", help="make every size symbolic; these results are kept apart")
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    add("--samples", type=int, default=4, help="the most samples of an entry for each dtype")
    add("--again", nargs="+", choices=STATUSES, default=(), help="run entries with these results again")
    add("--workers", type=int, default=1)
    add("--limit", type=int, default=120, help="processor seconds after which an entry counts as hung")
    add("--results", type=Path, default=ROOT / "build" / "conformance", help="the folder for results")
    add("--write-docs", action="store_true", help="only write the results so far to the docs")
    given = parser.parse_args()
    if min(given.samples, given.workers, given.limit) < 1:
        parser.error("--samples, --workers and --limit must be at least 1")
    for pattern in given.entries:
        if not fnmatch.filter(ENTRIES, pattern):
            parser.error(f"no entry matches '{pattern}'")
    return given


def results_of(jobs, given):
    """The dtypes of an entry are run together, and apart if that ends the worker."""

    def run(name, dtypes):
        return check(name, dtypes, given.samples, given.device, given.dynamic)

    together = {}
    for name, dtype in jobs:
        together.setdefault(name, []).append(dtype)
    workers = [Worker(run, given.limit) for _ in range(given.workers)]
    waiting, idle, busy = list(together.items())[::-1], list(workers), {}
    try:
        while waiting or busy:
            while waiting and idle:
                worker, job = idle.pop(), waiting.pop()
                worker.submit(*job)
                busy[worker.connection] = worker, job
            for connection in wait(list(busy)):
                worker, (name, dtypes) = busy.pop(connection)
                idle.append(worker)
                try:
                    yield from worker.result()
                except Died as death:
                    if len(dtypes) > 1:
                        waiting += [(name, [dtype]) for dtype in dtypes]
                    else:
                        yield Outcome(name, dtypes[0], death.status, str(death))
    finally:
        for worker in workers:
            worker.close()


def main():
    given = options()
    if given.write_docs:
        found = {device: outcomes.read(given.results / f"{device}.jsonl") for device in DEVICES}
        return report.write(ROOT / "docs/reference/conformance.md", found)
    path = given.results / f"{given.device}{'-dynamic' if given.dynamic else ''}.jsonl"
    known = outcomes.read(path)
    names = [name for name in ENTRIES if any(fnmatch.fnmatch(name, each) for each in given.entries or "*")]
    wanted = [(name, dtype) for dtype in given.dtypes for name in names if supports(name, dtype)]
    jobs = [job for job in wanted if given.entries or job not in known or known[job].status in given.again]
    progress = tqdm(
        results_of(jobs, given),
        total=len(wanted),
        initial=len(wanted) - len(jobs),
        unit="entry",
        disable=None,
    )
    for outcome in progress:
        outcomes.append(path, outcome)
        known[outcome.entry, outcome.dtype] = outcome
    failed = [known[job] for job in wanted if known[job].status in FAILURES]
    for outcome in failed:
        print(f"{outcome.status}: {outcome.entry}, {outcome.dtype}: {outcome.detail}")
    print(report.summary({given.device: {job: known[job] for job in wanted}}))
    return bool(failed)


if __name__ == "__main__":
    os.environ["DEVIR_CACHE_SIZE"] = "0"  # Thousands of kernels would push the user's own out.
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    gc.freeze()
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command goes on from here")
