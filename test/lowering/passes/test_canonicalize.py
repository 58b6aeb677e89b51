import functools

import pytest

import devir
from devir.dialect import reference

from support.programs import random_program


@pytest.mark.parametrize("seed", range(20))
def test_it_keeps_the_meaning_the_signature_and_the_weights(seed):
    case = random_program(seed, ("cpu", "cuda:0") if seed % 2 else ("cpu",))
    module = devir.to_ir(case.module, passes="canonicalize")
    case.check(functools.partial(reference.evaluate, module))
    assert str(module.entry().type) == str(case.module.entry().type)
    assert set(module.weights) == set(case.module.weights)
