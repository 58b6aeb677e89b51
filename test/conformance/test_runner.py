"""The conformance runner notices what it is there to notice."""

import os
import signal

import pytest

from conformance import outcomes
from conformance.cases import cases_of, evenly
from conformance.check import check
from conformance.worker import Died, Worker


def misbehave(how):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    while how == "hang":
        pass
    return how


def test_a_worker_outlives_a_crash_and_a_hang():
    worker = Worker(misbehave, limit=0.2)
    try:
        for how in ("crash", "hang"):
            worker.submit(how)
            with pytest.raises(Died) as death:
                worker.result()
            assert death.value.status == how
        worker.submit("return")
        assert worker.result() == "return"
    finally:
        worker.close()


def test_results_survive_an_interrupted_write(tmp_path):
    path = tmp_path / "cpu.jsonl"
    outcomes.append(path, outcomes.Outcome("add", "bool", "wrong"))
    path.write_text(path.read_text() + '\n{"entry": "su')
    outcomes.append(path, later := outcomes.Outcome("add", "bool", "pass"))
    assert outcomes.read(path) == {("add", "bool"): later}


def test_samples_are_spread_evenly():
    assert evenly(range(100), 4) == [12, 37, 62, 87]


def test_a_wrong_number_or_dtype_fails():
    (case,), _ = cases_of("cumsum", "float32", 1)
    (right,) = case.expected
    case.compare([right])
    for wrong in (right * 1.001, right.double(), right * float("nan")):
        with pytest.raises(AssertionError):
            case.compare([wrong])


def test_a_pass_and_a_refusal():
    assert [(each.status, each.run) for each in check("flip", ["int64", "bool"], 2, "cpu")] == [
        ("pass", 2)
    ] * 2
    (outcome,) = check("randn", ["float32"], 1, "cpu")
    assert outcome.status == "refused" and outcome.detail.startswith("aten.randn draws")
