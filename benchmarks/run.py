"""Times devir beside its peers. Keep the machine idle. docs/reference/performance.md describes the method."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import signal
import sys
import time
from pathlib import Path

from devir.runtime.cpu.threads import thread_count

from harness import BUILD, ROOT, machine, report
from harness.engines import ENGINES, OPTIONAL, PEERS, split
from harness.engines.base import version
from harness.results import Results
from harness.sections import SECTIONS, Bench, select
from harness.workloads import WORKLOADS


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"Sections: {', '.join(SECTIONS)}. Workloads: {', '.join(WORKLOADS)}."
    )
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="NAME", help="sections, and workloads or their prefixes")
    add("--engines", nargs="+", choices=["devir", *PEERS, *OPTIONAL], help="default: all that are installed")
    add("--threads", type=int, default=thread_count(None), help="for every engine (default: %(default)s)")
    add("--rounds", type=int, default=5, help="turns for each engine (default: %(default)s)")
    add("--seconds", type=float, default=0.15, help="the length of a turn (default: %(default)s)")
    add(
        "--results", type=Path, default=BUILD / "results.json", help="the file that runs add their figures to"
    )
    add("--report", action="store_true", help="measure nothing, and report the figures kept")
    add(
        "--write-docs",
        action="store_true",
        help="put the tables and the plot in docs/reference/performance.md",
    )
    options = parser.parse_args()
    if min(options.threads, options.rounds, options.seconds) <= 0:
        parser.error("--threads, --rounds and --seconds must be more than 0")
    try:
        options.plan = select(options.only)
    except ValueError as error:
        parser.error(str(error))
    # Those that the targets name are never left out in silence: a missing one shows as failed.
    installed = [engine for engine in OPTIONAL if all(map(version, ENGINES[engine].packages))]
    options.engines = options.engines or ["devir", *PEERS, *installed]
    if not any(engines_for(section, name, options) for section, name in options.plan):
        parser.error("those sections do not apply to those workloads and engines")
    if options.report and not options.results.exists():
        parser.error(f"{options.results} does not exist; run without --report first")
    return options


def engines_for(section: str, workload: str, options: argparse.Namespace) -> list[str]:
    able = [engine for engine in options.engines if WORKLOADS[workload].kind in ENGINES[engine].kinds]
    named = ((name, *split(name)) for name in SECTIONS[section].engines or able)
    return [
        name
        for name, engine, precision in named
        if engine in able and precision in WORKLOADS[workload].precisions
    ]


def measure(options: argparse.Namespace) -> Results:
    results = Results(machine.describe(options.threads))
    if options.results.exists():
        kept = Results.load(options.results)
        if kept.machine != results.machine:
            sys.exit(f"{options.results} is for {kept.machine}; remove it, or name another with --results")
        results = kept
    packages = (package for engine in options.engines for package in ENGINES[engine].packages)
    results.versions |= {package: number for package in packages if (number := version(package))}
    if (load := machine.load(0.5)) > machine.IDLE_LIMIT:
        print(f"warning: other work takes {load:.1f} cores, so the figures will mean little", file=sys.stderr)

    BUILD.mkdir(parents=True, exist_ok=True)
    run, start = datetime.datetime.now().isoformat(timespec="seconds"), time.monotonic()
    with contextlib.closing(Bench(options.threads, options.rounds, options.seconds)) as bench:
        for section, name in options.plan:
            if not (engines := engines_for(section, name, options)):
                continue
            print(f"[{time.monotonic() - start:4.0f} s] {section} {name}", file=sys.stderr)
            row = SECTIONS[section].measure(bench, name, engines)
            for engine, cell in row.items():
                cell.run = run
                if cell.failure:
                    print(f"         {engine} failed: {cell.failure}", file=sys.stderr)
            results.record(section, name, row)
            results.save(options.results)
    print(f"[{time.monotonic() - start:4.0f} s] done; logs are in {BUILD / 'logs'}", file=sys.stderr)
    return results


def main() -> None:
    options = parse_options()
    # Exit by an exception, which ends the workers on its way.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    results = Results.load(options.results) if options.report else measure(options)
    texts = report.blocks(results)
    for name in (name for name in ("versions", *dict(options.plan)) if name in texts):
        print(f"\n## {name}\n\n{texts[name]}")
    if options.write_docs:
        from harness.report import plot

        page = ROOT / "docs/reference/performance.md"
        if "latency" in results.sections:
            plot.draw(results, page.with_suffix(".svg"))
            texts["latency"] += "\n\n![Speed of each engine against the fastest peer](performance.svg)"
        page.write_text(report.fill(page.read_text(), texts))


if __name__ == "__main__":
    main()
