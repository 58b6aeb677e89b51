import os
from pathlib import Path

import pytest

import devir

from support.saved_programs import lookup

# Commands that the tests start inherit this, so nothing is written to the user's own cache.
os.environ["DEVIR_CACHE_DIR"] = str(Path(__file__).parent.parent / "build" / "cache")


@pytest.fixture(scope="session")
def program():
    return devir.compile(lookup())


@pytest.fixture
def saved(program, tmp_path):
    path = tmp_path / "my modèle.devir"
    program.save(path)
    return path
