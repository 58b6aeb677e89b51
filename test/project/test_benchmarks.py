"""The benchmark's logic, on made-up figures."""

import math
import operator
import os
from pathlib import Path

import numpy as np
import pytest

from harness import ceilings, machine, report
from harness.results import Cell, Results, mismatch
from harness.sections import SECTIONS, interleaved, select
from harness.timing import time_calls
from harness.worker import Failure, Worker
from harness.workloads import quality

ROOT = Path(__file__).parents[2]
WORK = {"flops": [1e9], "flop_rate": [1e12], "bytes": [1e6], "bandwidth": [1e10]}


def row(run="", **milliseconds):
    return {
        engine: Cell(failure=ms, run=run)
        if isinstance(ms, str)
        else Cell({"seconds": [ms / 1e3], **WORK}, run=run)
        for engine, ms in milliseconds.items()
    }


def line(text, start):
    return next(line for line in text.splitlines() if line.startswith(f"| {start}"))


def test_the_ratio_is_to_the_fastest_named_peer_and_failures_show():
    results = Results("a CPU")
    results.record("latency", "vit-base", row(devir=4, eager=9, inductor="no <op>", onnxruntime=2, iree=1))
    text = report.blocks(results)["latency"]
    assert (
        line(text, "ViT") == "| ViT-base | 4.00 | 9.00 | failed | 2.00 | 1.00 | 0.50x | 25% of 1000 GFLOP/s |"
    )
    assert "Inductor failed on ViT-base: no &lt;op&gt;" in text


def test_a_failed_model_cannot_meet_a_target():
    results = Results("a CPU")
    for (_, name), peer in zip(select(["model"]), [1, 4] * 3 + [2], strict=True):
        results.record("latency", name, row(devir=1, eager=peer))
    mean = "speed of whole models, geometric"
    assert line(report.blocks(results)["latency"], mean).endswith("| 2.00x | at least 1.30x | yes |")
    results.record("latency", "minilm-16", row(devir="no rule"))
    assert line(report.blocks(results)["latency"], mean).endswith(
        "(6 of 7 workloads) | at least 1.30x | unknown |"
    )


def test_parts_of_a_run_are_merged_and_marked(tmp_path):
    results = Results("a CPU")
    results.record("latency", "vit-base", row("first", devir=4, eager=2))
    results.save(tmp_path / "results.json")
    results = Results.load(tmp_path / "results.json")
    results.record("latency", "vit-base", row("second", devir=1))
    assert "| ViT-base † | 1.00 | 2.00 | 2.00x |" in report.blocks(results)["latency"]


def test_the_page_has_a_place_for_every_table():
    page = (ROOT / "docs/reference/performance.md").read_text()
    texts = report.blocks(Results("a \\1 CPU", sections={section: {} for section in SECTIONS}))
    filled = report.fill(page, texts)
    assert texts.keys() > SECTIONS.keys() and "a \\1 CPU" in filled and report.fill(filled, texts) == filled
    with pytest.raises(ValueError, match="no section 'versions'"):
        report.fill("", texts)


def test_a_run_leaves_the_sections_that_it_did_not_measure():
    page = "<!-- versions --><!-- /versions --><!-- int8 -->another CPU<!-- /int8 -->"
    assert "another CPU" in report.fill(page, report.blocks(Results("a CPU")))


def test_selection(monkeypatch):
    monkeypatch.setattr(machine, "has_bfloat16", lambda: True)
    assert select(["minilm-16", "mlp"]) == [("latency", name) for name in ("minilm-16", "mlp-1", "mlp-64")]
    assert select(["compile", "vit"]) == [("compile", "vit-base")]
    assert select(["generation"]) == [("generation", "smollm2")]
    assert {section for section, _ in select([])} == SECTIONS.keys()
    with pytest.raises(ValueError, match="unknown name 'bert'"):
        select(["bert"])


def test_rounds_rotate_and_skip_the_failed():
    assert "".join(interleaved(row(a=1, b=1, c="failed", d=1), 2)) == "abdbda"


def test_outputs_are_checked_by_element():
    expected = np.ones(100_000, np.float32)
    assert mismatch(expected + 1e-6, expected) is None
    for wrong in (1.001, np.nan):
        assert "differs" in mismatch(np.append(expected[1:], np.float32(wrong)), expected)
    assert "[1, 100000]" in mismatch(expected[None], expected)


def test_the_warm_up_is_not_counted():
    calls = []
    turn = time_calls(lambda: calls.append(1 if calls else 50), 8, clock=lambda: sum(calls))
    assert turn == (1, 1)


def test_a_precision_is_compared_with_the_fastest_peer_at_that_precision():
    def cell(ms, error):
        return Cell({"seconds": [ms / 1e3], "error": [error], "agreement": [0.975], "bytes": [88e6]})

    results = Results("a CPU")
    cells = {"openvino:bf16": cell(1, 0.01), "openvino:int8": cell(3, 0.1), "onnxruntime:int8": cell(5, 0.4)}
    results.record("int8", "vit-base", {"devir:int8": cell(2, 0.2), **cells})
    texts = report.blocks(results)
    assert "| devir, int8 | 2.00 (1.50x) | 2.0e-01 | 97.5% of classes | 88.0 |" in texts["int8"]
    assert line(texts["int8"], "error in int8").endswith("2.00x (1 of 4 workloads) | at most 1.00x | no |")


def test_measures_of_quality():
    expected, logits = np.log([[0.75, 0.25], [0.6, 0.4]]), np.log([[0.25, 0.75], [0.6, 0.4]]) + 7
    assert quality.divergence(logits, expected) == pytest.approx(math.log(3) / 4)
    assert quality.same_top(logits, expected) == 0.5
    assert quality.relative_error(np.array([3.0, 5.0]), np.array([3.0, 4.0])) == pytest.approx(0.2)
    assert quality.cosine(np.eye(2), np.array([[1.0, 1.0], [1.0, -1.0]])) == pytest.approx(0.5**0.5)


@pytest.mark.parametrize("streams", ceilings._STREAMS)
def test_the_bandwidth_loop_reads_every_element_once_a_pass(streams):
    steps, lanes = 3, ceilings._LANES
    raw = np.arange((steps * 8 + 1) * lanes + 16, dtype=np.float32)
    data = raw[-raw.ctypes.data % 64 // 4 :][: steps * 8 * lanes]
    assert ceilings._read_loop(streams)(data.ctypes.data, steps, 2) == 2 * data.sum() + sum(range(8)) * lanes


def test_a_worker_is_suspended_between_requests_and_survives_failures(tmp_path):
    worker = Worker(tmp_path / "log", {})
    try:
        status = Path(f"/proc/{worker.ask(os.getpid)}/status")
        assert "State:\tT" in status.read_text()
        with pytest.raises(Failure, match="ValueError"):
            worker.ask(math.sqrt, -1)
        with pytest.raises(Failure, match="status 3"):
            worker.ask(os._exit, 3)
        assert worker.ask(operator.add, 1, 2, alone=True) == 3
    finally:
        worker.close()
