import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import devir
from devir.dialect.parse import reader

DOCS = Path(__file__).parents[2] / "docs"
PAGES = runpy.run_path(str(DOCS / "generate.py"))["PAGES"]


def examples(language):
    return re.findall(
        rf"```{language}\n(.*?)```", (DOCS / "reference/dialect.md").read_text("utf-8"), re.DOTALL
    )


@pytest.mark.parametrize("file", PAGES)
def test_generated_pages_are_current(file):
    assert (DOCS / file).read_text("utf-8") == PAGES[file](), f"docs/{file} is out of date; run `make docs`"


def test_the_ir_examples_read_and_the_symbolic_one_runs():
    placed, symbolic = examples("mlir")
    assert "cuda:0" in str(reader.parse(placed))
    x = np.ones((3, 4), np.float32)
    assert devir.compile(symbolic)(x, x[0, :2]).shape == (12,)


def test_the_builder_example_runs(capsys):
    (example,) = examples("python")
    exec(example, {})
    assert "devir.matmul" in capsys.readouterr().out


def test_a_dynamic_size_never_broadcasts():
    builder = devir.Builder()
    program = devir.compile(builder.finish(builder.input("a", ("n",)) + builder.input("b", (4,))))
    with pytest.raises(devir.Error, match="has size 1 in dimension 0, but 4 is expected"):
        program(np.ones(1, np.float32), np.ones(4, np.float32))
