"""Installs the last commit into clean environments. DEVIR_TEST_PYTHONS lists the interpreters to try."""

import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import devir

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
    url = f"git+{(folder / 'clone').as_uri()}"
    return {"wheel": next(folder.glob("*.whl")), "git": url, "serving": f"{url}#subdirectory=serving"}


def install(python, source, folder):
    """Gives a function that runs a command in `folder`, with nothing but the new environment's tools."""
    tools = folder / "venv" / "bin"
    subprocess.run([python, "-m", "venv", tools.parent], check=True)
    subprocess.run([tools / "pip", "install", "-q", "--no-compile", source], check=True)

    def run(command, status=0):
        environment = {"PATH": str(tools), "HOME": str(folder)}
        done = subprocess.run(
            shlex.split(command), cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python", PYTHONS)
def test_a_plain_install_compiles_and_runs_with_no_other_tool(sources, source, python, tmp_path):
    run = install(python, sources[source], tmp_path)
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
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize("python", PYTHONS)
def test_the_small_install_runs_saved_programs_and_explains_the_rest(sources, python, tmp_path):
    run = install(python, sources["serving"], tmp_path)
    installed = {
        line.partition("==")[0].replace("_", "-")
        for line in run("pip list --format=freeze --disable-pip-version-check").split()
    }
    assert installed - {"pip", "setuptools"} == {"devir-runtime", "numpy", "ml-dtypes"}
    shutil.copy(SCORER, tmp_path)
    devir.compile(SCORER).save(tmp_path / "scorer.devir")
    np.save(tmp_path / "x.npy", FEATURES)
    run("devir run scorer.devir x.npy -o y.npy")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), SCORES, rtol=1e-5)
    assert "kernels" in run("devir explain scorer.devir")
    assert devir.__version__ in run("devir --version")
    for command in ("devir compile scorer.mlir", "python -c 'from devir import compile'"):
        assert "uninstall it and install devir" in run(command, status=1)
    shutil.rmtree(tmp_path / "venv")
