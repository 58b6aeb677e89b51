"""Packed weights never go stale."""

import ctypes
import gc
import io
import os
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from devir.frontend.dynamo.weights import packing, watching

pytestmark = pytest.mark.filterwarnings("error:devir runs")


def compiled(model):
    return torch.compile(model, backend="devir")


def mlp():
    return nn.Sequential(nn.Linear(8, 40), nn.GELU(), nn.LayerNorm(40), nn.Linear(40, 3))


def replace_parameter(model):
    model[0].weight = nn.Parameter(torch.randn(40, 8))


def assign_data(model):
    model[3].bias.data = torch.randn(3)


def write_to_data(model):
    model[0].weight.data += 1


CHANGES = [
    lambda model: model.load_state_dict(mlp().state_dict()),
    lambda model: model[0].weight[5, 5].add_(9),
    replace_parameter,
    assign_data,
    write_to_data,
    lambda model: torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.randn(40, 8))),
]


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_weights_are_packed_once_and_changes_are_noticed(programs, change):
    model, x = mlp(), torch.randn(2, 8)
    fast = compiled(model)
    for count in (1, 2):
        for _ in range(2):
            assert_close(fast(x), model(x))
        assert [len(program.plan.arguments) for program in programs] == [1] * count
        change(model)


@torch.no_grad()
def test_a_weight_that_keeps_changing_becomes_an_argument(programs):
    model, x = mlp(), torch.randn(2, 8)
    fast = compiled(model)
    for _ in range(8):
        assert_close(fast(x), model(x))
        model[3].bias += 1
    assert [len(program.plan.arguments) for program in programs] == [1] * packing.MOST_CHANGES + [2]


@torch.no_grad()
def test_instances_keep_their_own_weights_and_free_them(programs):
    models, x = [mlp(), mlp()], torch.randn(2, 8)
    fast = compiled(lambda model, x: model(x))
    for model in models * 2:
        assert_close(fast(model, x), model(x))
    assert len(programs) == 2
    program = weakref.ref(programs.pop())
    del model, models[1]
    gc.collect()
    assert program() is None


SIZE = 96  # A square weight is then too large to be compared on every call.
X = torch.ones(2, SIZE)


def small(path):
    return torch.randn(3, SIZE)


def large(path):
    return torch.randn(SIZE, SIZE)


def mapped(path):
    torch.save(large(path), path)
    os.utime(path, (0, 0))
    return torch.load(path, mmap=True)


def from_numpy(path):
    return torch.from_numpy(large(path).numpy())


def shared(path):
    return large(path).share_memory_()


def by_pointer(weight):
    return np.ctypeslib.as_array(ctypes.cast(weight.data_ptr(), ctypes.POINTER(ctypes.c_float)), weight.shape)


# Each gives something through which a weight can be written without PyTorch counting it.
HANDLES = {
    "data": lambda weight: weight.data,
    "numpy": lambda weight: weight.detach().numpy(),
    "dlpack": lambda weight: np.from_dlpack(weight.detach()),
    "pointer": by_pointer,
}


@pytest.mark.parametrize("handle", HANDLES)
@pytest.mark.parametrize("memory", [small, large, mapped, from_numpy, shared])
def test_a_watch_sees_every_write_or_declines(tmp_path, memory, handle):
    weights = {0: nn.Parameter(memory(tmp_path / "w.pt"))}
    first, second = watching.Watch(weights), watching.Watch(weights)
    assert first.positions == ([] if memory in (from_numpy, shared) else [0])
    assert not first.changed(weights)
    held = HANDLES[handle](weights[0])
    held[1, 5] += 1
    assert first.changed(weights) == second.changed(weights) == first.positions
    if handle != "pointer":  # Nothing shows that an address has been kept.
        later = watching.Watch(weights)
        assert later.positions == ([0] if memory is small or (memory, handle) == (large, "data") else [])
        held[2, 5] += 1
        assert later.changed(weights) == later.positions


def test_a_watch_sees_a_mapped_file_change(tmp_path):
    weights = {0: nn.Parameter(mapped(tmp_path / "w.pt"))}
    watch = watching.Watch(weights)
    with open(tmp_path / "w.pt", "r+b") as file:
        file.seek(20_000)
        file.write(bytes(4))
    assert watch.changed(weights) == [0]


def test_a_weight_that_keeps_losing_its_mark_counts_as_changed():
    weights = {0: nn.Parameter(large(None))}
    watch, found = watching.Watch(weights), []
    for _ in range(watching.MOST_ALARMS):
        weights[0].data_ptr()
        found += watch.changed(weights)
    assert found == [0]


@pytest.mark.parametrize("memory", [large, mapped])
@torch.no_grad()
def test_reading_a_weight_compiles_nothing_and_writing_is_followed(programs, tmp_path, memory):
    model = nn.Linear(SIZE, SIZE)
    model.weight = nn.Parameter(memory(tmp_path / "w.pt"))
    fast, address, state = compiled(model), model.weight.data_ptr(), model.state_dict()
    for _ in range(2):
        assert_close(fast(X), model(X))
        torch.save(state, io.BytesIO())
    assert [len(program.plan.arguments) for program in programs] == [1]
    model.weight.data[7] = model.weight.data[9]
    view = model.weight.detach().numpy()
    for row in range(3):
        assert_close(fast(X), model(X))
        view[row] = 0
    assert model.weight.data_ptr() == address


@torch.no_grad()
def test_an_input_that_is_written_to_becomes_a_view_of_a_weight():
    weight = nn.Parameter(torch.ones(2))
    fast = compiled(lambda x: x.add_(1) * weight)
    assert fast(torch.ones(2)).tolist() == [2, 2]
    with pytest.warns(UserWarning, match="shares memory with a packed weight"):
        assert fast(weight.detach()).tolist() == [4, 4]


@torch.no_grad()
def test_a_weight_that_becomes_another_view_of_its_memory():
    model = nn.Linear(SIZE, SIZE)
    fast = compiled(lambda x: model(x))
    for _ in range(2):
        assert_close(fast(X), model(X))
        model.weight.data = model.weight.data.t()


def test_weights_that_were_made_in_inference_mode(programs):
    with torch.inference_mode():
        model = nn.Linear(SIZE, SIZE)
        fast = compiled(model)
        for row in range(2):
            assert_close(fast(X), model(X))
            model.weight[row] = 0
    assert [len(program.plan.arguments) for program in programs] == [1, 1]


@pytest.mark.parametrize("length", [4, SIZE * SIZE])
@torch.no_grad()
def test_a_buffer_can_still_be_resized(length):
    warnings.filterwarnings("ignore", "devir runs some calls")  # Dynamo may not trace again.
    model = nn.Module()
    model.register_buffer("table", torch.ones(length))
    fast = compiled(lambda x: x * model.table.sum())
    assert_close(fast(X), X * length)
    model.table.resize_(2 * length).fill_(1)
    assert_close(fast(X), X * 2 * length)
