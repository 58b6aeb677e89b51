"""The examples in the README and the docs run as written. The tutorial has a test of its own."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import devir

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def is_excerpt(block):
    return block.startswith(("class ", "@")) and "devir.compile" not in block


class Model(torch.nn.Module):
    """Stands for the reader's own, with the submodule paths that the examples name."""

    def __init__(self):
        super().__init__()
        self.embeddings = torch.nn.Linear(8, 8)
        self.encoder = torch.nn.ModuleDict(
            {"layer": torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6)))}
        )

    def forward(self, x):
        return self.encoder.layer(self.embeddings(x))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.stem != "tutorial"],
    ids=lambda page: page.name,
)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = Model().eval(), torch.ones(2, 8)
    given = {"devir": devir, "np": np, "torch": torch, "model": model, "x": x, "args": (x,)}
    with devir.emulate_cuda(count=2):
        given["program"] = devir.compile(model, (x,))
        for block in blocks(page, "python"):
            if is_excerpt(block):
                sources = (
                    path.read_text("utf-8")
                    for folder in ("dialect", "frontend", "lowering")
                    for path in (ROOT / folder).rglob("*.py")
                )
                assert any(block in source for source in sources), "this excerpt no longer matches the code"
            else:
                exec(block, given)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in (re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)
