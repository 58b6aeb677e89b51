"""Placement as PyTorch users meet it, on a tiny random BERT and, with the marker `models`, on MiniLM."""

import re

import pytest
import torch
import transformers
from torch.export import Dim

import devir
from devir.cli import main

TINY = transformers.BertConfig(
    vocab_size=3000, hidden_size=64, num_hidden_layers=4, num_attention_heads=2, intermediate_size=256
)
SHAPES = dict.fromkeys(["input_ids", "attention_mask"], (Dim("batch", max=2), Dim("length", min=2, max=16)))


@pytest.fixture(scope="module", params=["tiny", pytest.param("MiniLM", marks=pytest.mark.models)])
def bert(request):
    if request.param == "MiniLM":
        return transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    torch.manual_seed(0)
    return transformers.BertModel(TINY).eval()


def tokens(batch, length):
    ids = torch.randint(1000, 3000, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}


def nbytes(module):
    return sum(parameter.nbytes for parameter in module.parameters())


def checked(model, memory, **options):
    """The program's report and its profile at the largest size, after a comparison with eager."""
    program = devir.compile(model, kwargs=tokens(2, 8), dynamic_shapes=SHAPES, **options)
    with devir.emulate_cuda(2, memory), torch.no_grad():
        for inputs in (tokens(1, 5), tokens(2, 16)):
            torch.testing.assert_close(dict(program(**inputs)), dict(model(**inputs)), atol=1e-4, rtol=1e-4)
        return program.explain(), program.profile(**inputs)


def test_embeddings_on_the_cpu_and_layers_over_two_gpus(bert):
    count = bert.config.num_hidden_layers
    layers = {f"encoder.layer.{n}": 2 * n // count for n in range(count)}
    report, profile = checked(bert, "1GiB", device_map={"embeddings": "cpu", **layers, "pooler": 1})
    hidden = 2 * 16 * bert.config.hidden_size * 4
    routes = [(copy.source, copy.target) for copy in profile.transfers if copy.nbytes == hidden]
    assert routes == [("cpu", "cuda:0"), ("cuda:0", "cuda:1"), ("cuda:1", "cpu")]
    assert report.devices["cuda:0"].weights <= nbytes(bert.encoder) / 2


def test_one_gpu_a_third_of_its_size(bert):
    budget = nbytes(bert) // 3
    assert bert.embeddings.word_embeddings.weight.nbytes > budget
    report, profile = checked(bert, budget, device="cuda", memory_budget={"cuda:0": budget})
    assert 0.9 * budget < profile.peak_bytes["cuda:0"] <= budget
    assert profile.bytes_copied < nbytes(bert.encoder) - budget / 2
    assert report.devices["cpu"].ops <= 4


def test_auto_over_two_gpus_a_third_of_its_size(bert, slow_cpu):
    budget = nbytes(bert) // 3
    report, profile = checked(bert, budget, device="auto", memory_budget={0: budget, 1: budget})
    assert all(nbytes(bert.encoder) / 3 < profile.peak_bytes[gpu] <= budget for gpu in ("cuda:0", "cuda:1"))
    assert not any("no room" in copy.reason for copy in report.copies)


class Careless(torch.nn.Module):
    def forward(self, x):
        on_gpu = x.cuda()
        first = on_gpu + x
        second = on_gpu * x.to("cuda:1")
        third = on_gpu - torch.ones(4, device="cpu")
        return first, second, third, on_gpu * x.sum()


def test_every_mismatch_is_reported_at_once_with_its_lines():
    with pytest.raises(devir.Error) as raised:
        devir.compile(Careless(), (torch.ones(4),), None, None, None, None, None, "error")
    start, text = Careless.forward.__code__.co_firstlineno, str(raised.value)
    errors = re.findall(
        r"test_models.py:(\d+):\d+: error: .* runs on (\S+), but operand \d is on (\S+);", text
    )
    assert [(int(line) - start, *devices) for line, *devices in errors] == [
        (2, "cuda:0", "cpu"),
        (3, "cuda:0", "cuda:1"),
        (4, "cuda:0", "cpu"),
    ]
    assert text.count("on_gpu = x.cuda()") == text.count('move it with .to("cuda:0")') == 3


def test_the_command_explains_an_exported_model_under_a_budget(tmp_path, capsys):
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))
    torch.export.save(torch.export.export(model, (torch.ones(2, 128),)), tmp_path / "model.pt2")
    options = ["--device", "cuda", "--device-map", "3=cuda:1", "--memory-budget", "cuda:0=150KiB"]
    assert main(["explain", str(tmp_path / "model.pt2"), *options]) == 0
    shown = capsys.readouterr().out
    assert "cuda:0 -> cuda:1" in shown and "no room on cuda:0" in shown and "150.0 KiB" in shown
    assert main(["explain", str(tmp_path / "model.pt2"), "--memory-budget", "2GiB"]) == 1
    assert "write GPU=AMOUNT" in capsys.readouterr().err


class Accumulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Conv2d(32, 32, 3, padding=1) for _ in range(4)))
        self.register_buffer("total", torch.ones(1, 32, 4, 4))

    def forward(self, x):
        return self.total.add_(self.layers(x)) * 2


@torch.no_grad()
def test_convolutions_and_state_at_the_smallest_budget():
    model, x = Accumulator(), torch.randn(1, 32, 4, 4)
    with pytest.raises(devir.Error) as refusal:
        devir.compile(model, (x,), device="cuda", memory_budget={0: 0})
    least = int(re.search(r"works is (\d+) bytes", str(refusal.value))[1])
    program = devir.compile(model, (x,), device="cuda", memory_budget={0: least})
    with devir.emulate_cuda(1, least):
        for _ in range(2):
            torch.testing.assert_close(program(x), model(x))
            assert program.profile(x).peak_bytes["cuda:0"] <= least < nbytes(model) / 2
