import pytest

import devir
from devir.runtime.cpu import linker

from support.arm import needs_arm, run_on_arm
from support.programs import random_program
from support.saved_programs import lookup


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


@needs_arm
def test_random_programs_run_on_arm(tmp_path):
    programs = [random_program(seed) for seed in range(60)]
    jobs = [(devir.compile(program.module, target="armv8-a"), program.calls) for program in programs]
    for program, results in zip(programs, run_on_arm(tmp_path, jobs), strict=True):
        found = iter(each if isinstance(each, tuple) else [each] for each in results)
        program.check(lambda *arguments, found=found: next(found))
