"""A few of the random stateful modules; `make test-stateful` tries thousands."""

import pytest

from support.stateful_programs import check_compile, check_torch_compile, stateful_program


@pytest.mark.parametrize("seed", [0, 1, 3, 5, 6, 8, 9, 11])
def test_devir_compile_gives_eagers_answers(seed):
    assert check_compile(stateful_program(seed)) is None


@pytest.mark.parametrize("seed", [0, 1, 3, 5, 6, 2323])
def test_torch_compile_gives_eagers_answers(seed):
    verdict = check_torch_compile(stateful_program(seed))
    assert verdict is None or verdict.startswith("same")
