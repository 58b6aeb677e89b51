"""The demo and the GPU check, on emulated GPUs."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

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
    assert "devir.mul_tensor" in output and "devir_host.wait" in output and output.endswith("They agree.\n")
    assert ("emulated" in output) != ("compute capability" in output)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    subprocess.run([sys.executable, CHECK / "write.py", folder], check=True)
    return folder


def check(bundle, gpus):
    command, environment = (
        [sys.executable, "-c", BARE, CHECK / "run.py", bundle],
        {"DEVIR_EMULATE_CUDA": gpus},
    )
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_gpu_check_passes_from_a_bare_checkout_and_fails_on_a_wrong_result(bundle):
    done = check(bundle, "2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(" 0 failed, 0 skipped, on emulated GPUs\n") and " ms" not in done.stdout

    arrays = dict(np.load(bundle / "softmax.npz"))
    arrays["out1_0"] *= 1.001
    np.savez(bundle / "softmax.npz", **arrays)
    done = check(bundle, "1")
    assert done.returncode == 1 and " 1 failed, 1 skipped" in done.stdout
