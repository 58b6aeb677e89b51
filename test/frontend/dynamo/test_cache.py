"""Whole graphs on disk."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support.saved_programs import python

pytestmark = pytest.mark.filterwarnings("error:devir runs")


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("DEVIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("DEVIR_CACHE_SIZE", "1GiB")
    with torch.no_grad():
        yield tmp_path / "graphs"


class Net(nn.Module):
    """It has large and small weights, a constant, a written input, and results that are views and sizes."""

    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(96, 96), 2

    def forward(self, x):
        y = self.linear(x.add_(1)) * self.scale + torch.tensor([0.5])
        return y[1:], y.t().cos(), x.shape[0] * 2


def check_afresh(model, *shapes, **options):
    torch.compiler.reset()
    fast = torch.compile(model, backend="devir", **options)
    for shape in shapes or [(3, 96)]:
        check(fast, model, shape)
    return fast


def check(fast, model, shape=(3, 96)):
    ours = torch.randn(shape)
    theirs = ours.clone()
    assert_close((fast(ours), ours), (model(theirs), theirs), check_stride=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_is_found_again_and_still_follows_its_weights(programs, dynamic):
    model = Net()
    check_afresh(model, dynamic=dynamic)
    model = copy.deepcopy(model)
    fast = check_afresh(model, *([(5, 96), (7, 96)] if dynamic else []), dynamic=dynamic)
    assert len(programs) == 1
    for row in range(2):
        model.linear.weight.data[row] = 0
        check(fast, model)
    assert len(programs) == 3


def test_whatever_the_program_depends_on_is_in_the_key(programs):
    model = Net()
    changes = [
        lambda: None,
        lambda: model.linear.weight.data[5, 5].neg_(),
        lambda: model.linear.bias.data[5].neg_(),
        lambda: setattr(model.linear.weight, "data", model.linear.weight.data.t()),
        lambda: setattr(model, "scale", 3),
    ]
    for change in changes:
        change()
        check_afresh(model)
    check_afresh(model, (4, 96))
    check_afresh(model, options={"threads": 1})
    assert len(programs) == len(changes) + 2


def test_the_guards_that_compiling_adds_are_kept(programs, monkeypatch):
    from devir.frontend.dynamo import tracing

    def guarding(graph, mark_writes=tracing.mark_writes):
        (size,) = (node.meta["val"] for node in graph.nodes if isinstance(node.meta.get("val"), torch.SymInt))
        bool(size > 5)
        return mark_writes(graph)

    def model(x):
        return x * 2

    monkeypatch.setattr(tracing, "mark_writes", guarding)
    check_afresh(model, (3,), dynamic=True)
    check_afresh(model, (4,), (8,), dynamic=True)
    assert len(programs) == 2
    check_afresh(model, (9,), dynamic=True)
    check_afresh(model, (2,), dynamic=True)
    assert len(programs) == 2


def test_the_users_own_functions_are_never_kept():
    factors = [2]

    @torch.compiler.allow_in_graph
    def scaled(x):
        return x * factors[0]

    for factors[0] in (2, 3):
        check_afresh(lambda x: scaled(x))


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(bytes(64))])
@pytest.mark.parametrize("which", [min, max])
def test_a_damaged_file_is_made_again(programs, folder, damage, which):
    model = Net()
    check_afresh(model)
    damage(which(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns))
    for _ in range(2):
        check_afresh(model)
    assert len(programs) == 2


def test_a_second_process_needs_no_compiler():
    code = """
import sys, torch
torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).requires_grad_(False), torch.ones(2, 8)
torch.testing.assert_close(torch.compile(model, backend="devir")(x), model(x))
print("torch_mlir" in sys.modules or "llvmlite" in sys.modules)
"""
    assert [python(code).strip() for _ in range(2)] == ["True", "False"]
