"""Every pass, and the generated code, agrees with the NumPy reference on random programs."""

import contextlib
import functools
import os

import pytest

import devir
from devir.dialect import reference
from devir.dialect.module import Module
from devir.dialect.parse import reader
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.host.builder import is_lowered
from devir.lowering.pipeline import pipeline
from devir.lowering.placement_phase import placement_passes

from support.programs import random_program, run

SEEDS = range(int(os.environ.get("DEVIR_TEST_PROGRAMS", "60")))


def reparsed(module):
    return Module(reader.parse(str(module)).mlir, module.weights)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_code(seed):
    case = random_program(seed)
    case.check(functools.partial(run, devir.compile(case.module)))


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_each_pass_leaves_ir_that_parses_and_means_the_same(seed):
    case = random_program(seed)

    @contextlib.contextmanager
    def check(step, module):
        yield
        printed = reparsed(module)
        if is_lowered(printed.entry()) or step.name == "fuse":
            case.check(functools.partial(run, devir.compile(printed)))
        if not is_lowered(printed.entry()):
            case.check(functools.partial(reference.evaluate, printed))

    module = case.module.clone()
    run_passes(module, pipeline(module, placement_passes()), [check, verify_each])
