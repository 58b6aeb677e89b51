"""The demo and the GPU check, on emulated GPUs."""

import dataclasses
import re
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

import devir

from support import fake_cupy

ROOT = Path(__file__).parents[2]
CHECK = ROOT / "benchmarks" / "gpu_check"


def test_the_demo_shows_both_forms_and_checks_its_answer(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    first_screen = "\n".join(output.splitlines()[:24])
    assert re.search(
        r'(?s)device<"cuda:0">.*"devir.mul_tensor".*"devir.full".*"devir.copy".*"devir.mul"', first_screen
    )
    (in_readme,) = re.findall(r"```mlir\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    assert all(line in first_screen for line in in_readme.splitlines() if not line.startswith("//"))
    assert output.endswith("They agree.\n")
    assert ("emulated" in output) != ("compute capability" in output)


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(CHECK)
    # Importing PyTorch's test helpers, as the conformance tests do, forbids setting its flags.
    monkeypatch.setitem(torch.backends.ContextProp.__set__.__globals__, "flags_frozen", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    return types.SimpleNamespace(**runpy.run_path(str(CHECK / "run.py")))


def test_the_gpu_check_times_what_it_takes_for_a_real_gpu(gpu_check, monkeypatch, capsys):
    """It looks at the report's form, never at a time."""
    fake_cupy.install(monkeypatch, sys.modules)
    case = dataclasses.replace(gpu_check.cases.PARTS["row_sum"], timed=(1,), has_target=True)
    monkeypatch.setitem(gpu_check.cases.PARTS, "row_sum", case)
    monkeypatch.setattr(gpu_check.timing, "COPY_BYTES", 1024)
    monkeypatch.setattr(gpu_check.timing, "ROUND_SECONDS", 0)
    monkeypatch.setattr(gpu_check.timing, "peers", lambda *_: {"torch.compile": 0.0})
    assert gpu_check.main(["--only=row_sum"]) == 0, capsys.readouterr().out
    line = r"at 1: devir [0-9.]+ ms, .* \d+% of the copy bandwidth, .* MISSES the target of 1.5"
    assert re.search(line, capsys.readouterr().out)


def test_the_gpu_checks_reference_and_peers_mix_no_devices(gpu_check, monkeypatch):
    monkeypatch.setattr(gpu_check.timing, "seconds_per_call", lambda call: (call(), 1.0)[1])
    with devir.checking() as report:
        for case in gpu_check.cases.SMALL_MODELS.values():
            (sample,) = gpu_check.checks.samples(case, [2])
            assert gpu_check.timing.peers(case, sample.inputs) == {"eager": 1.0, "torch.compile": 1.0}
    assert not report.errors


def test_the_gpu_check_reports_no_emulated_time_and_fails_on_a_wrong_result(gpu_check, monkeypatch, capsys):
    with devir.emulate_cuda(1):
        assert gpu_check.main(["--only=released", "--only=two_gpus", "--only=softmax"]) == 0
        output = capsys.readouterr().out
        assert output.endswith("17 passed, 0 failed, 1 skipped, on emulated GPUs\n") and " ms" not in output

        compiled = devir.compile
        wrong = gpu_check.cases.Function(lambda x: x.softmax(1) * 1.001)
        monkeypatch.setattr(devir, "compile", lambda _, *args, **options: compiled(wrong, *args, **options))
        assert gpu_check.main(["--only=softmax"]) == 1
        assert "FAILED: Mismatch: the relative error is 0.001" in capsys.readouterr().out


@pytest.mark.models
def test_the_whole_gpu_check(gpu_check, capsys):
    with devir.emulate_cuda(2):
        assert gpu_check.main([]) == 0, capsys.readouterr().out


@pytest.mark.models
def test_the_gpu_check_times_each_kind_of_case(gpu_check, monkeypatch, capsys):
    fake_cupy.install(monkeypatch, sys.modules)
    monkeypatch.setattr(gpu_check.timing, "COPY_BYTES", 1024)
    monkeypatch.setattr(gpu_check.timing, "ROUND_SECONDS", 0)
    names = [*gpu_check.cases.SMALL_MODELS, "graph_replay", "two_gpus"]
    assert gpu_check.main([f"--only={name}" for name in names]) == 0, capsys.readouterr().out
    assert capsys.readouterr().out.count("at 1: devir") == len(names)
