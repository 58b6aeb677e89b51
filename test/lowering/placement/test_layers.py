"""`device="auto"` for models that outgrow their GPUs."""

import pytest
import torch
from torch import nn

import devir

WIDTH, PROMPT = 256, 32
MATRIX = 4 * WIDTH * WIDTH


@pytest.fixture(autouse=True)
def no_latency(tmp_path, monkeypatch):
    """Without the fixed costs, a small model is placed as a large one is."""
    path = tmp_path / "calibration.json"
    path.write_text('{"cpu": {"copy_seconds": 1e-7}, "cuda": {"copy_seconds": 1e-7, "launch_seconds": 0}}')
    monkeypatch.setattr("devir.compiler.stored_calibration", lambda: path)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(1000, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.register_buffer("cache", torch.zeros(WIDTH, WIDTH))

    def decode(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x).tanh()
        self.cache[ids] = x
        return x @ self.cache

    def prefill(self, ids):
        return self.decode(ids)


def compiled(**options):
    ids = torch.arange(PROMPT)
    entries = {"decode": {"args": (ids[:1].clone(),)}, "prefill": {"args": (ids,)}}
    return devir.compile(Recurrent(), entries=entries, device="auto", **options)


def check(program):
    model = Recurrent()
    for name, ids in ("prefill", torch.arange(PROMPT)), ("decode", torch.tensor([PROMPT])):
        with torch.no_grad():
            torch.testing.assert_close(program[name](ids), getattr(model, name)(ids), atol=1e-5, rtol=1e-4)


def streamed_bytes(program):
    return sum(each.nbytes for each in program.explain().copies if "no room" in each.reason)


@pytest.mark.parametrize("budgets", [[5 * MATRIX], [3 * MATRIX, 3 * MATRIX]])
def test_one_token_is_computed_where_the_weights_are_and_a_prompt_streams_them(budgets, tmp_path):
    compiled(memory_budget=dict(enumerate(budgets))).save(tmp_path / "model.devir")
    program = devir.load(tmp_path / "model.devir")
    with devir.emulate_cuda(len(budgets), budgets[0]):
        check(program)
    decode, prefill = program["decode"], program["prefill"]
    assert streamed_bytes(decode) == 0 and decode.explain().devices["cpu"].kernels > 2
    assert streamed_bytes(prefill) >= 2 * MATRIX
    assert prefill.explain().devices["cpu"].kernels == 2  # They check the ids, and pick the table's rows.
    assert all(program.explain().devices[f"cuda:{gpu}"].weights > 2 * MATRIX for gpu in range(len(budgets)))
    assert "1 layer with state (256.0 KiB; self.cache)" in str(decode.explain())
    assert "streamed to cuda" in str(prefill.explain()) and "streamed to" not in str(decode.explain())
    assert "prefill: the cost model expects" in program._repr_html_()
    for entry, other in (decode, "rest_streamed_time"), (prefill, "rest_on_cpu_time"):
        forecast = entry.plan.examples.forecast
        assert forecast.time < min(getattr(forecast, other), forecast.cpu_time)


def test_memory_that_is_taken_is_not_planned_with():
    with devir.emulate_cuda(1, 20 * MATRIX):
        roomy = compiled()
        assert roomy.explain().devices["cuda:0"].budget is None and streamed_bytes(roomy) == 0
        taken = devir.tensor(torch.zeros(15, WIDTH, WIDTH), "cuda:0")
        program = compiled()
        check(program)
        assert MATRIX < program.explain().devices["cuda:0"].peak_bytes < (20 - taken.shape[0]) * MATRIX


def test_a_gpu_without_room_for_scratch_memory_is_left_out():
    program = compiled(memory_budget={0: 1000})
    check(program)
    assert not program.explain().copies


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(16, WIDTH, WIDTH // 4) / 16)
        self.dense = nn.Parameter(torch.randn(WIDTH // 4, 16 * WIDTH) / 8)

    def forward(self, x, chosen):
        return (x @ self.experts[chosen]).sum(0) @ self.dense


def test_experts_cost_what_is_read_of_them():
    """Both weights have one size and there is room for one, so the one that is read whole stays."""
    model, args = Mixture(), (torch.randn(1, WIDTH), torch.tensor([3, 9]))
    program = devir.compile(model, args, device="auto", memory_budget={0: 6 * MATRIX})
    with devir.emulate_cuda(1, 6 * MATRIX), torch.no_grad():
        torch.testing.assert_close(program(*args), model(*args), atol=1e-4, rtol=1e-4)
    assert "resident on cuda:0: 1 layer (1.0 MiB; dense)" in str(program.explain())
    assert sum(each.nbytes for each in program.explain().copies) < MATRIX / 4
