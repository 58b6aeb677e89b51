"""Several methods of one model as the functions of one module."""

import numpy as np
import pytest
import torch
from torch import nn

import devir
from devir.dialect.function import state
from devir.dialect.function.signature import Signature
from devir.dialect.reference import evaluate
from devir.frontend.model import import_entries


class Memo(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(16, 16)
        self.register_buffer("memory", torch.ones(16))

    def encode(self, x):
        self.memory = self.proj(x).sum(0) * torch.tensor([1.0] * 80)[:16]

    def step(self, y, *, scale):
        return self.proj(y) * self.memory * scale + torch.tensor([2.0] * 80)[:16]

    def forward(self, y):
        return self.proj(y)


X, Y = torch.randn(3, 16), torch.randn(16)
ENTRIES = {
    "encode": {"args": (X,), "dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)},
    "step": {"args": (Y,), "kwargs": {"scale": 2}},
    "forward": {"args": (Y,)},
}


def alone(module, name):
    part = module.clone()
    for function in part.functions():
        if function.name.value != name:
            function.erase()
    return part


def test_entries_share_weights_and_state():
    model = Memo()
    module, conventions = import_entries(model, ENTRIES)
    module.verify()
    functions = {function.name.value: function for function in module.functions()}
    assert list(functions) == list(conventions) == list(ENTRIES)
    assert [key for key in module.weights if "proj" in key] == ["proj.weight"]
    with module.editing():
        assert [Signature.read(each).names[1:] for each in functions.values()] == [["self.memory"]] * 2 + [[]]
        assert [state.states_of(each) for each in functions.values()] == [{1: "memory"}, {1: "memory"}, {}]
        assert [state.writes_of(each) for each in functions.values()] == [{0: 1}, {}, {}]
    (memory,) = evaluate(alone(module, "encode"), X[:2].numpy(), module.weights["memory"])
    (result,) = evaluate(alone(module, "step"), Y.numpy(), memory)
    with torch.no_grad():
        model.encode(X[:2])
        np.testing.assert_allclose(result, model.step(Y, scale=2), atol=1e-5)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({}, "at least one method"),
        (["step"], "at least one method"),
        ({"step": (Y,)}, r"entries\['step'\] is a tuple"),
        ({"step": {"arg": (Y,)}}, "has the key 'arg'; it takes args, kwargs"),
        ({"stepp": {}}, "not a method of Memo; did you mean 'step'"),
        ({"memory": {}}, "not a method"),
        ({"forward": {"args": (Y,)}, "step": {"args": (Y,)}}, "do not fit Memo.step"),
    ],
)
def test_bad_entries_are_refused(entries, message):
    with pytest.raises(devir.Error, match=message):
        import_entries(Memo(), entries)
