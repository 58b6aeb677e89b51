"""DEVIR_TEST_ARM_PYTHON is a command that runs an AArch64 Python with NumPy and ml_dtypes."""

import os
import pickle
import shlex
import subprocess
from pathlib import Path

import pytest

import devir

ARM_PYTHON = shlex.split(os.environ.get("DEVIR_TEST_ARM_PYTHON", ""))
needs_arm = pytest.mark.skipif(not ARM_PYTHON, reason="needs DEVIR_TEST_ARM_PYTHON")
RUN_SAVED = """
import pickle, sys
sys.path.insert(0, sys.argv[1])
import devir
results = []
for path, calls in pickle.load(sys.stdin.buffer):
    program = devir.load(path, threads=2)
    results.append([program(*arguments) for arguments in calls])
pickle.dump(results, sys.stdout.buffer)
"""


def run_on_arm(folder, jobs):
    """Each job is a program and the arguments of its calls. Gives the results of each job's calls."""
    paths = [folder / f"{number}.devir" for number in range(len(jobs))]
    for path, (program, _) in zip(paths, jobs, strict=True):
        program.save(path)
    (folder / "devir").symlink_to(Path(devir.__file__).parent)
    given = pickle.dumps([(path, calls) for path, (_, calls) in zip(paths, jobs, strict=True)])
    return pickle.loads(subprocess.check_output([*ARM_PYTHON, "-c", RUN_SAVED, folder], input=given))
