"""The demo and the GPU check, on emulated GPUs."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import fake_cupy

ROOT = Path(__file__).parents[2]
CHECK = ROOT / "benchmarks" / "gpu_check"
# Runs a script as if nothing were installed but what the runtime needs.
BARE = """
import importlib.machinery, runpy, sys
find = importlib.machinery.PathFinder.find_spec
hidden = {"devir", "torch", "torch_mlir", "scipy", "safetensors"}
importlib.machinery.PathFinder.find_spec = lambda name, *rest: None if name in hidden else find(name, *rest)
sys.argv.pop(0)
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_demo_shows_both_forms_and_checks_its_answer(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    first_screen = "\n".join(output.splitlines()[:24])
    assert re.search(
        r'(?s)device<"cuda:0">.*"devir.mul_tensor".*"devir.full".*"devir.copy".*"devir.mul"', first_screen
    )
    assert output.endswith("They agree.\n")
    assert ("emulated" in output) != ("compute capability" in output)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    some = [f"--only={name}" for name in ("softmax", "row_sum", "cpu_and_gpu", "two_gpus", "transformer")]
    subprocess.run([sys.executable, CHECK / "write.py", folder, *some], check=True)
    return folder


def check(bundle, gpus):
    command, environment = (
        [sys.executable, "-c", BARE, CHECK / "run.py", bundle],
        {"DEVIR_EMULATE_CUDA": gpus},
    )
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_gpu_check_times_what_it_takes_for_a_real_gpu(bundle, tmp_path, monkeypatch, capsys):
    """It looks at the report's form, never at a time."""
    cases = json.loads((bundle / "cases.json").read_text())
    chosen = {name: cases[name] | {"timed_batch": 6} for name in ("row_sum", "cpu_and_gpu")}
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    (folder / "cases.json").write_text(json.dumps(chosen))
    fake_cupy.install(monkeypatch, sys.modules)
    monkeypatch.syspath_prepend(CHECK)
    script = runpy.run_path(str(CHECK / "run.py"))
    monkeypatch.setattr(script["timing"], "COPY_BYTES", 1024)
    monkeypatch.setattr(script["timing"], "ROUND_SECONDS", 0)
    assert script["main"]([str(folder)]) == 0, capsys.readouterr().out
    assert re.search(r"row_sum +ok  devir [0-9.]+ ms, \d+% of the copy bandwidth", capsys.readouterr().out)


def test_the_gpu_check_passes_from_a_bare_checkout_and_fails_on_a_wrong_result(bundle, tmp_path):
    done = check(bundle, "2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(" 0 failed, 0 skipped, on emulated GPUs\n") and " ms" not in done.stdout

    bundle = shutil.copytree(bundle, tmp_path / "bundle")
    cases = json.loads((bundle / "cases.json").read_text())
    (bundle / "cases.json").write_text(json.dumps({name: cases[name] for name in ("softmax", "two_gpus")}))
    arrays = dict(np.load(bundle / "softmax.npz"))
    arrays["out1_0"] *= 1.001
    np.savez(bundle / "softmax.npz", **arrays)
    done = check(bundle, "1")
    assert done.returncode == 1 and " 1 failed, 1 skipped" in done.stdout


@pytest.mark.models
def test_the_whole_gpu_check_with_minilm(tmp_path):
    subprocess.run([sys.executable, CHECK / "write.py", tmp_path, "--also=minilm"], check=True)
    done = check(tmp_path, "2")
    assert done.returncode == 0 and "minilm           ok" in done.stdout, done.stdout + done.stderr
