"""What each release stored opens whole, and runs.

The files of a released version must never change. A new version adds a folder, with `write.py`.
"""

import pickle
import platform
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import devir

from released import sources
from released.sources import ramp, ramped
from support import fake_cupy
from support.gpu_kernels import assembled
from support.saved_programs import check_lookup

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the files hold x86-64 code")

HERE = Path(__file__).parent
FOLDERS = sorted(folder.name for folder in HERE.glob("version-*"))
IDS = torch.tensor([3, 0, 19, 7, 7])


@pytest.fixture(params=FOLDERS)
def folder(request):
    return HERE / request.param


@pytest.fixture(params=["emulator", "cupy"])
def gpus(request, monkeypatch):
    """The fake of CuPy is given the PTX, as a real GPU's driver would be."""
    if request.param == "cupy":
        fake_cupy.install(monkeypatch, sys.modules)
        yield
    else:
        with devir.emulate_cuda(count=2):
            yield


@pytest.fixture(params=["as stored", "saved again"])
def load(request, folder, tmp_path):
    def load(name, **options):
        program = devir.load(folder / f"{name}.devir", **options)
        if request.param == "as stored":
            return program
        program.save(tmp_path / "again.devir")
        return devir.load(tmp_path / "again.devir")

    return load


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_the_first_saved_program():
    program = devir.load(HERE / "version-1" / "lookup.devir")
    check_lookup(program)
    with pytest.raises(devir.Error, match="index out of range"):
        program(ids=np.array([20]), scale=1.0)


@pytest.mark.parametrize("name", ["cpu", "cuda", "two-gpus", "budget"])
def test_a_model_computes_checks_and_explains(load, gpus, name):
    program, model = load(name), ramped(sources.Encoder(64 if name == "budget" else 16))
    for ids in (
        IDS,
        IDS,
        IDS.flip(0),
        IDS[:1],
    ):  # The second call captures graphs, and the third replays them.
        assert_close(program(ids=ids), model(ids))
    with pytest.raises(devir.Error, match=r"sources.py:\d+.*index out of range"):
        program(torch.tensor([20]))
    with pytest.raises(devir.Error, match="rows must be at most 16"):
        program(torch.zeros(17, dtype=torch.int64))
    explanation, profile = program.explain(), program.profile(IDS[:3])
    assert len(explanation.copies) == profile.copies
    assert {device: usage.peak_bytes for device, usage in explanation.devices.items()} == profile.peak_bytes
    assert sum(usage.kernels for usage in explanation.devices.values()) == profile.launches
    assert all(copy.reason for copy in explanation.copies)
    if name == "budget":
        assert profile.peak_bytes["cuda:0"] <= explanation.devices["cuda:0"].budget == 40_000


def test_a_program_moves_between_gpus(load, gpus):
    program = load("two-gpus", device_map={"cuda:0": "cuda:1", "cuda:1": "cuda:0"})
    assert_close(program(IDS), ramped(sources.Encoder())(IDS))
    assert "cuda:0 is now cuda:1" in str(program.explain())


def test_tensors_on_a_gpu(load, gpus):
    x = ramp(5, 4)
    result = load("on-gpu")(devir.tensor(x, "cuda:1"))
    assert str(result.device) == "cuda:1"
    assert_close(torch.from_numpy(result.numpy()), (x @ x.T).exp().sum(1).cumsum(0))


def test_a_scalar_goes_by_value(load, gpus):
    assert_close(load("by-value")(ramp(3), torch.tensor(-3.0)), ramp(3) * -3)


def test_products_in_half_precision(load, gpus):
    inputs = ramp(3, 8).half(), ramp(8, 2).half()
    assert_close(load("half")(*inputs), sources.half_product(*inputs))


@pytest.mark.parametrize("name", ["state", "state-cuda"])
def test_state_goes_on_from_where_it_was_saved(load, gpus, name):
    program, model, x = load(name), sources.Cache(), ramp(80)
    model(x, torch.tensor([1]))
    with pytest.raises(devir.Error, match="index out of range"):
        program(x, torch.tensor([4]))
    for at in (2, 0, 2):
        assert_close(program(x * at, torch.tensor([at])), model(x * at, torch.tensor([at])))
    program.reset()
    assert_close(program(x, torch.tensor([3])), sources.Cache()(x, torch.tensor([3])))


@pytest.mark.parametrize("folder", FOLDERS[1:], indirect=True)
@pytest.mark.parametrize("name", ["entries", "entries-cuda"])
def test_entries_share_their_state(load, gpus, name):
    program, model, inputs = load(name), sources.Entries(), (ramp(80), torch.tensor([2]))
    assert_close(program(*inputs), model(*inputs))
    assert_close(torch.as_tensor(program["recall"]()), model.recall())


@pytest.mark.parametrize("folder", FOLDERS[1:], indirect=True)
def test_narrow_weights(load):
    expected = ramped(sources.Encoder(64))(IDS)
    assert (load("int8")(IDS) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", ["written", "written-cuda"])
def test_written_inputs(load, gpus, name):
    ours, eagers = (ramp(3, 2).T, ramp(3)), (ramp(3, 2).T, ramp(3))
    assert_close(load(name)(*ours), sources.write_input(*eagers))
    assert_close(ours, eagers)


def test_a_layout_that_decides_is_checked(load):
    program = load("layout")
    assert_close(program(ramp(2, 3)), sources.layout_decides(ramp(2, 3)))
    with pytest.raises(devir.Error, match="not laid out as its example"):
        program(ramp(3, 2).T)


def test_each_kind_of_result(load):
    inputs = ramp(2, 3), {"bias": [ramp(3)]}
    got, expected = load("nested")(*inputs, scale=2.0, dtype=torch.float64), sources.nested(*inputs)
    assert (type(got["pair"]), type(got["class"])) == (sources.Pair, sources.Output)
    assert_close(got["pair"], expected["pair"])
    assert_close(got["class"].scores, expected["class"].scores)
    assert_close(got["list"][0], expected["list"][0])
    assert got["list"][1:] == [None, 3, "text", 0.5]
    with pytest.raises(devir.Error, match=r"expected torch\.float64"):
        load("nested")(*inputs, dtype=torch.float16)
    assert load("scalars")(np.zeros(5, np.int32), 4, 1.5, True) == (5, 8, 2.25, True)
    assert load("scalars").threads == 1
    assert load("no-result")(np.zeros(2, np.float32)) is None


def test_pickles(folder):
    program, tensor = pickle.loads((folder / "program-and-tensor.pickle").read_bytes())
    assert program(np.zeros(1, np.int32), 1, 2.0, False) == (1, 2, 4.0, False)
    assert tensor.numpy().tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("suffix", ["mlir", "mlirbc"])
def test_ir(folder, suffix):
    program = devir.compile(folder / f"tally.{suffix}")
    assert [program(x=np.ones(2, np.float32)).tolist() for _ in range(2)] == [[3, 3], [6, 6]]


def test_nvidias_assembler_takes_the_stored_ptx(folder):
    stored = [devir.load(path) for path in sorted(folder.glob("*.devir"))]
    on_gpus = [program for program in stored if "cuda" in program._executor.executable.code]
    assert len(on_gpus) >= 8
    for program in on_gpus:
        assert assembled(program, "sm_80")
