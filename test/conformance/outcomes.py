"""What became of each entry, kept in a file that a run appends to."""

import json
from dataclasses import asdict, dataclass

# Worst first. An entry has the worst status of its samples.
FAILURES = ("crash", "hang", "wrong")
STATUSES = (*FAILURES, "refused", "pass", "no samples")


@dataclass
class Outcome:
    entry: str
    dtype: str
    status: str
    detail: str = ""
    run: int = 0
    available: int = 0
    passed: int = 0
    by_float64: int = 0  # samples that passed only by their distance from the float64 result


def read(path):
    """The last outcome of each entry and dtype. A line that an interrupted run left unfinished is skipped."""
    lines = path.read_text().splitlines() if path.exists() else []
    outcomes = (Outcome(**json.loads(line)) for line in lines if line.endswith("}"))
    return {(outcome.entry, outcome.dtype): outcome for outcome in outcomes}


def append(path, outcome):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write("\n" + json.dumps(asdict(outcome)))
