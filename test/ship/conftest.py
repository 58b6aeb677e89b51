import pytest
from ship.programs import lookup

import devir


@pytest.fixture(scope="session")
def program():
    return devir.compile(lookup())


@pytest.fixture
def saved(program, tmp_path):
    path = tmp_path / "my modèle.devir"
    program.save(path)
    return path
