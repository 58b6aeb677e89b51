"""`devir.check` on one call of a model."""

import copy
import dataclasses
import inspect

import pytest
import torch
import transformers as hf
from torch import nn

import devir

from support.marked_lines import assert_as_marked


class Buggy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 4)
        self.scale = torch.ones(4)
        self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]

    def forward(self, x):
        n = len(x)
        x = x + self.embed(torch.arange(n))  # error
        mask = torch.ones(n, n)
        mask = mask.tril()
        x = mask @ x  # error
        x = x * self.scale.sqrt()  # error
        for layer in self.layers:
            x = layer(x)  # error
        return x + nn.Linear(4, 4)(x)  # error


def test_each_error_names_its_cause_and_its_fix():
    report = devir.check(Buggy(), (torch.ones(3, 4),))
    assert_as_marked(report, Buggy)
    first = inspect.getsourcelines(Buggy)[1]
    expected = [
        ("functional.embedding mixes tensors on cpu and cuda:0; pass device=x.device to torch.arange", 9),
        ("pass device=x.device to torch.ones", 10),
        ("use register_buffer, so that model.to() moves self.scale", 4),
        ("make it an nn.ModuleList", 5),
        ("this Linear is no submodule", 16),
    ]
    for error, (text, origin) in zip(report.errors, expected, strict=True):
        assert error.file == __file__ and text in error.message
        assert error.notes[0].endswith(f"test_model.py:{first + origin}")
    assert str(report).endswith("5 errors, 0 warnings")
    assert not devir.check(Buggy(), (torch.ones(3, 4),), device="cpu").errors


class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.history, self.calls, self.lazy = [], torch.zeros(()), nn.LazyLinear(2)
        self.optimizer = torch.optim.SGD(self.parameters(), momentum=0.5)

    def forward(self, x):
        self.calls += 1
        self.latest = self.lazy(self.last(self.norm(self.first(x.add_(torch.randn_like(x))))))
        self.history.append(self.latest)
        self.latest.square().sum().backward()
        self.optimizer.step()
        self.eval().requires_grad_(False)


@pytest.mark.parametrize(
    "options", [{}, {"device": "cpu"}, {"device_map": {"first": 0, "norm": "cpu", "last": 1, "lazy": 1}}]
)
def test_the_model_is_left_as_it_was(options):
    model, x = Trainer(), torch.ones(3, 4)
    weight = model.first.weight
    weight.grad = gradient = torch.ones(4, 4)
    state = {name: value.clone() for name, value in model.state_dict().items() if "lazy" not in name}
    attributes, random, address = set(vars(model)), torch.get_rng_state(), weight.data_ptr()
    assert not devir.check(model, (x,), **options).errors
    torch.testing.assert_close({name: model.state_dict()[name] for name in state}, state, rtol=0, atol=0)
    assert model.last.weight is weight and weight.data_ptr() == address and weight.requires_grad
    assert weight.grad is gradient and gradient.eq(1).all() and model.first.bias.grad is None
    assert (
        model.training and set(vars(model)) == attributes and not model.history and not model.optimizer.state
    )
    assert model.calls == 0 and x.eq(1).all() and torch.equal(torch.get_rng_state(), random)
    assert model.lazy(x).shape == (3, 2)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        x = self.a(x)
        return x + self.b(x)  # error


def test_device_map():
    model, x = Residual(), torch.ones(2)
    report = devir.check(model, (x,), device_map={"a": 0, "b": "cuda:3"})
    assert_as_marked(report, Residual)
    assert "cuda:3 and cuda:0" in report.errors[0].message
    for device_map in ({"": 1}, {"a": 0, "b": "cpu"}, {"a": "disk", "b": 1}, {"a": "cpu", "b": "cpu"}):
        assert not devir.check(model, (x,), device_map=device_map).errors


def test_inputs_of_any_structure_are_moved():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor

    def function(batch, nested, *, encoding):
        assert batch.x.device == nested["a"][0].device == encoding["ids"].device == torch.device("cuda:1")

    x = torch.ones(2)
    encoding = hf.BatchEncoding({"ids": x})
    devir.check(function, (Batch(x), {"a": [x]}), {"encoding": encoding}, device="cuda:1")
    assert encoding["ids"] is x


def test_an_exception_carries_what_was_found():
    model = Buggy()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="size of tensor") as raised:
        devir.check(model, (torch.ones(3, 5),))
    assert "torch.arange" in raised.value.__notes__[0]
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": 3}, "cannot check a int"),
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"device_map": "auto"}, "a dict from its submodules' paths"),
        ({"device_map": {"c": 0}}, "names 'c', which the model lacks; its submodules are 'a', 'b'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(devir.Error, match=message):
        devir.check(**{"model": Residual(), "args": (torch.ones(2),), **options})


def test_generate():
    config = hf.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    model, ids = hf.LlamaForCausalLM(config).eval(), torch.randint(3, 32, (2, 4))
    for options in ({"do_sample": True}, {"num_beams": 2}):
        for device_map in (None, {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}):
            report = devir.check(
                model.generate, (ids,), {"max_new_tokens": 3, **options}, device_map=device_map
            )
            assert not report.errors, report
    with torch.no_grad():
        cache = model(ids).past_key_values
    assert not devir.check(model, (ids,), {"past_key_values": cache}).errors
    assert cache.get_seq_length() == 4
    with devir.checking() as report:
        model.cuda()(ids)
    assert [error.file for error in report.errors] == [__file__]
    assert "modeling_llama.py" in report.errors[0].notes[0]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_left_as_it_was():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    before = copy.deepcopy(model.state_dict())
    assert not devir.check(model, (torch.rand(3, 2),)).errors
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_is_on_pretend_gpus_already():
    with devir.checking() as outer:
        model = Buggy().cuda()
        model.scale = model.scale.cuda()
        assert len(devir.check(model, (torch.ones(3, 4),)).errors) == 4
        assert model.embed.weight.is_cuda
    assert not outer.errors and not outer.warnings
