"""Installs the last commit into clean environments. DEVIR_TEST_PYTHONS lists the interpreters to try."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from support.saved_programs import FEATURES, ROOT, SCORER, SCORES

pytestmark = pytest.mark.install

PYTHONS = os.environ.get("DEVIR_TEST_PYTHONS", "").split() or [sys.executable]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./clone"], cwd=folder, check=True
    )
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{(folder / 'clone').as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python", PYTHONS)
def test_a_plain_install_compiles_and_runs_with_no_other_tool(sources, source, python, tmp_path):
    tools = tmp_path / "venv" / "bin"
    subprocess.run([python, "-m", "venv", tools.parent], check=True)
    subprocess.run([tools / "pip", "install", "-q", "--no-compile", sources[source]], check=True)

    def run(command, status=0):
        environment = {"PATH": str(tools), "HOME": str(tmp_path)}
        done = subprocess.run(command.split(), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    shutil.copy(SCORER, tmp_path)
    np.save(tmp_path / "x.npy", FEATURES)
    assert "devir.matmul" in run("devir-opt scorer.mlir")
    run("devir compile scorer.mlir")
    run("devir run scorer.devir x.npy -o y.npy")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), SCORES, rtol=1e-5)
    run("devir export-c scorer.devir")
    assert (tmp_path / "devir" / "runner.h").exists() and any((tmp_path / ".cache/devir/kernels").iterdir())
    assert "devir[torch]" in run("devir compile model.pt2", status=1)
    assert "devir[cuda]" in run("devir run scorer.mlir x.npy --device cuda:0", status=1)
    shutil.rmtree(tools.parent)
