"""The tables of docs/reference/conformance.md."""

from collections import Counter

from conformance.cases import DTYPES, ENTRIES, supports
from conformance.outcomes import FAILURES

MARKER = "<!-- `make conformance ARGS=--write-docs` writes the rest of this page. -->"
_TABLE = "conformance-table.md"
_DEVICE_NAMES = {"cpu": "CPU", "cuda": "emulated CUDA"}


def _table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def summary(found):
    rows = []
    for device, outcomes in found.items():
        for dtype in DTYPES:
            chosen = [outcome for outcome in outcomes.values() if outcome.dtype == dtype]
            counts = Counter(outcome.status for outcome in chosen)
            entries = f"{len(chosen)} of {sum(supports(name, dtype) for name in ENTRIES)}"
            results = (
                counts["pass"],
                counts["refused"],
                counts["no samples"],
                sum(map(counts.get, FAILURES & counts.keys())),
            )
            samples = sum(each.run for each in chosen), sum(each.by_float64 for each in chosen)
            rows += [[_DEVICE_NAMES[device], dtype, entries, *results, *samples]] if chosen else []
    header = (
        "device, dtype, entries run, pass, refused, no samples, wrong or crashed, samples run, by float64"
    )
    return _table(header.split(", "), rows)


def _cell(outcome):
    if outcome is None:
        return ""
    counts = f"{outcome.run}/{outcome.available}"
    if outcome.status == "pass":
        return counts
    return f"{outcome.status} ({outcome.passed} of {outcome.run} pass)" if outcome.passed else outcome.status


def _entries(found):
    columns = [(device, dtype) for device in found for dtype in DTYPES]
    columns = [(device, dtype) for device, dtype in columns if any(key[1] == dtype for key in found[device])]
    rows = []
    for name in sorted(ENTRIES, key=str.lower):
        outcomes = [found[device].get((name, dtype)) for device, dtype in columns]
        reason = next((each.detail for each in outcomes if each and each.detail), "")
        reason = reason.partition(";")[0][:120].replace("`", "'").replace("|", "/")
        rows += [[f"`{name}`", *map(_cell, outcomes), reason and f"`{reason}`"]] if any(outcomes) else []
    header = [dtype if device == "cpu" else f"CUDA {dtype}" for device, dtype in columns]
    return _table(["entry", *header, "first reason"], rows)


def write(page, found):
    introduction = page.read_text().partition(MARKER)[0]
    page.write_text(
        f"{introduction}{MARKER}\n\n## Results\n\n{summary(found)}\n\n"
        f"[The conformance table]({_TABLE}) has the result of each entry.\n"
    )
    page.with_name(_TABLE).write_text(
        "# Conformance table\n\n<!-- `make conformance ARGS=--write-docs` writes this page. -->\n\n"
        f"[Conformance]({page.name}) describes the method. "
        "`4/9` is a pass on 4 of the entry's 9 samples. An empty cell is a dtype that the entry lacks, or "
        f"that was not run.\n\n{_entries(found)}\n"
    )
