"""DEVIR_TEST_ARM_PYTHON is a command that runs an AArch64 Python with NumPy and ml_dtypes."""

import os
import pickle
import shlex
import subprocess
from pathlib import Path

import pytest

import devir
from devir.runtime.cpu import linker

from support.programs import random_program
from support.saved_programs import lookup

ARM_PYTHON = shlex.split(os.environ.get("DEVIR_TEST_ARM_PYTHON", ""))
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


def objects_for(target):
    compiled = devir.compile(lookup(), target=target)._executor.executable.code["cpu"]
    return [*compiled.kernels, compiled.pool]


@pytest.mark.parametrize("target", ["x86-64-v2", "armv8-a"])
def test_every_architecture_links_on_any_machine(target):
    library = linker.link(objects_for(target), ["devir_run"])
    assert library["devir_run"] != library["devir_pool_create"]


def test_a_missing_function_is_named():
    with pytest.raises(devir.Error, match="lacks the function absent"):
        linker.link(objects_for("x86-64-v2"), ["absent"])


@pytest.mark.skipif(not ARM_PYTHON, reason="needs DEVIR_TEST_ARM_PYTHON")
def test_random_programs_run_on_arm(tmp_path):
    programs = {tmp_path / f"{seed}.devir": random_program(seed) for seed in range(60)}
    for path, program in programs.items():
        devir.compile(program.module, target="armv8-a").save(path)
    (tmp_path / "devir").symlink_to(Path(devir.__file__).parent)
    jobs = pickle.dumps([(path, program.calls) for path, program in programs.items()])
    output = subprocess.check_output([*ARM_PYTHON, "-c", RUN_SAVED, tmp_path], input=jobs)
    for program, results in zip(programs.values(), pickle.loads(output), strict=True):
        found = iter(each if isinstance(each, tuple) else [each] for each in results)
        program.check(lambda *arguments, found=found: next(found))
