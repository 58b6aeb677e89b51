"""The runtime on emulated GPUs."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import devir
from devir.cli import main
from devir.runtime import plan as p
from devir.runtime.cuda import machines
from devir.runtime.errors import DeviceError, ExecutionError
from devir.runtime.units import parse_bytes

from support.mixed_devices import assert_close, data, layers, layers_reference, lookup, rebuilt

SPREAD = ["cuda:0", "cuda:1", "cpu", "cuda:1", "cuda:0"]


@pytest.fixture
def gpus():
    with devir.emulate_cuda(2):
        yield machines.machine().driver


def test_a_program_spans_three_devices_at_any_size(gpus):
    program = layers("cpu", SPREAD, "cpu")
    for seed, rows in enumerate([3, 3, 40, 0, 3, 1]):
        assert_close(program(data(rows, seed)), layers_reference(data(rows, seed), 5))


def test_only_the_programs_gpu_is_started_and_the_current_one_stays(gpus):
    layers("cpu", ["cuda:1"], "cpu")(data())
    assert (gpus.started, gpus.selection()) == ({1}, None)
    with gpus.on(0):
        layers("cpu", ["cuda:1"], "cpu")(data())
        assert gpus.selection() == 0


def test_repeated_sizes_replay_a_graph_on_new_addresses(gpus):
    program = layers("cuda:1", ["cuda:1"] * 4, "cuda:1")
    arguments = [devir.tensor(data(3, seed), "cuda:1") for seed in range(4)]
    results = [program(x) for x in arguments]
    assert gpus.replays == 3
    assert len({result.address for result in results}) == 4
    for x, result in zip(arguments, results, strict=True):
        assert str(result.device) == "cuda:1"
        assert_close(result, layers_reference(x.numpy(), 4))
    # A larger arena takes the place of the one that the graph used.
    for rows in (500, 3, 3):
        assert_close(program(devir.tensor(data(rows), "cuda:1")), layers_reference(data(rows), 4))


def test_a_value_read_on_the_host_is_not_frozen_into_a_graph(gpus):
    b = devir.Builder()
    x, scale = b.input("x", (3, 8), device="cpu"), b.input("scale", (), device="cpu")
    with b.on("cuda:0"):
        for _ in range(3):
            x = (x * scale) @ b.constant(np.eye(8, dtype=np.float32)[::-1])
    program = devir.compile(b.finish(x.to("cpu")))
    assert any(isinstance(step, p.ReadScalar) for step in program.plan.steps)
    for value in (1, 2, 3):
        assert_close(program(data(), np.float32(value)), data()[:, ::-1] * value**3)


@pytest.mark.parametrize("index", [np.s_[::2, :8], np.s_[::-1, 15:7:-1], np.s_[:1, 1:9]], ids=str)
def test_strided_and_underaligned_arguments_are_made_dense_on_the_gpu(gpus, monkeypatch, index):
    whole, program = np.hstack([data(4, 1), data(4, 2)]), layers("cuda:1", ["cuda:1"], "cuda:1")
    view = devir.tensor(whole, "cuda:1")[index]
    program(devir.tensor(data(), "cuda:1"))
    with monkeypatch.context() as patch:
        patch.setattr(gpus, "copy", None)
        result = program(view)
    assert_close(result, layers_reference(whole[index], 1))


def test_tensors_move_between_devices(gpus):
    tensor = devir.tensor(data(), "cuda:0")[:, ::-2].to("cuda:1")
    assert (tensor.device.index, gpus.memory.used(0)) == (1, 0)
    np.testing.assert_array_equal(tensor.to("cpu").numpy(), data()[:, ::-2])
    assert devir.tensor(np.empty((0, 2)), "cuda:0").to("cuda:1").numpy().shape == (0, 2)


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 2, 3), (2, 3, 0)])
def test_empty_products(gpus, shape):
    b = devir.Builder()
    product = b.input("a", ("m", "k"), device="cuda:0") @ b.input("b", ("k", "n"), device="cuda:0")
    a, c = np.ones(shape[:2], np.float32), np.ones(shape[1:], np.float32)
    program = devir.compile(b.finish(product.to("cuda:0")))
    np.testing.assert_array_equal(program(devir.tensor(a, "cuda:0"), devir.tensor(c, "cuda:0")), a @ c)


def test_the_first_fault_is_reported_as_on_the_cpu_and_then_forgotten(gpus):
    program = lookup()
    on_gpu, on_cpu = (step for step in program.plan.steps if getattr(step, "faults", ()))
    for indices, launch in (([0, 7, 2], on_gpu), ([2], on_cpu), ([7], on_gpu)):
        with pytest.raises(ExecutionError) as raised:
            program(np.array(indices))
        assert launch.faults[0] in str(raised.value)
        assert program(np.array([0, 1])).tolist() == [12, 10]


def test_threads_may_share_a_program(gpus):
    program = layers("cpu", SPREAD, "cpu")
    with ThreadPoolExecutor(4) as pool:
        for seed, result in enumerate(pool.map(lambda seed: program(data(3, seed)), range(24))):
            assert_close(result, layers_reference(data(3, seed), 5))


def test_a_profile_is_by_device_and_says_that_it_is_emulated(gpus):
    profile = layers("cpu", SPREAD, "cpu").profile(data())
    assert [copy.target for copy in profile.transfers] == [*SPREAD, "cpu"]
    assert (profile.copies, profile.bytes_copied) == (6, 6 * data().nbytes)
    assert {kernel.device for kernel in profile.kernels} == profile.device_seconds.keys() == set(SPREAD)
    assert all(seconds > 0 for seconds in profile.device_seconds.values())
    assert profile.peak_bytes["cuda:1"] >= 2 * 8 * 8 * 4 + 2 * data().nbytes
    assert profile.emulated and "emulated" in str(profile)


def test_running_out_of_memory_leaves_the_program_usable():
    program = layers("cpu", ["cuda:0"], "cpu")
    with devir.emulate_cuda(1, "8KiB"):
        with pytest.raises(DeviceError, match="on cuda:0: out of memory"):
            program(data(1000))
        assert_close(program(data()), layers_reference(data(), 1))


def test_a_program_is_set_up_anew_for_other_gpus_and_a_tensor_is_refused(tmp_path):
    program = layers("cuda:1", ["cuda:1"], "cuda:1")
    with devir.emulate_cuda(2):
        old = program(devir.tensor(data(), "cuda:1"))
    program.save(tmp_path / "saved.devir")
    with devir.emulate_cuda(2):
        for each in (program, devir.load(tmp_path / "saved.devir")):
            assert_close(each(devir.tensor(data(), "cuda:1")), layers_reference(data(), 1))
        for use in (program, np.asarray, lambda x: x.to("cuda:0"), lambda x: x[::2].contiguous()):
            with pytest.raises(DeviceError, match="another, emulated cuda:1"):
                use(old)
    with pytest.raises(DeviceError, match="another, emulated cuda:1"):
        old.numpy()


def test_a_saved_program_may_be_moved_onto_one_gpu(tmp_path):
    layers("cpu", SPREAD, "cpu").save(tmp_path / "saved.devir")
    with devir.emulate_cuda(1):
        program = devir.load(tmp_path / "saved.devir", {"cuda:1": "cuda:0"})
        assert_close(program(data()), layers_reference(data(), 5))


def test_emulated_memory_is_not_given_to_other_libraries(gpus):
    with pytest.raises(BufferError, match="emulated cuda:0"):
        devir.tensor([1], "cuda:0").__dlpack__()


def test_a_missing_wait_is_caught(gpus):
    """Between GPU streams it is an error. The host is not watched, so there it gives a wrong answer."""
    program = layers("cpu", SPREAD, "cpu")
    steps, caught = program.plan.steps, []
    for wait in (step for step in steps if isinstance(step, p.Wait)):
        if next(s for s in steps if isinstance(s, p.Record) and s.event == wait.event) in steps[:2]:
            continue  # It is for earlier calls, which on the emulator have ended; see test_cupy.py.
        broken = rebuilt(program, steps=tuple(step for step in steps if step is not wait))
        with pytest.raises((ExecutionError, AssertionError)) as raised:
            assert_close(broken(data()), layers_reference(data(), 5))
        caught.append("a wait is missing" in str(raised.value))
    assert len(caught) >= 10 and 0 < caught.count(False) <= 2


def test_a_pointer_from_the_wrong_device_is_caught(gpus):
    program = layers("cpu", SPREAD, "cpu")
    first, second, host, *_ = (step for step in program.plan.flat_steps() if isinstance(step, p.Launch))
    for step, message in (
        (second, "needs memory on cuda:1, but .* points to cuda:0"),
        (host, "a buffer on cuda:0"),
    ):
        planted = type(step)(**vars(step) | {"writes": first.writes})
        with pytest.raises(ExecutionError, match=message):
            rebuilt(program, steps=tuple(planted if s is step else s for s in program.plan.flat_steps()))(
                data()
            )


@pytest.mark.parametrize(
    "options", [{"count": 0}, {"count": 129}, {"count": True}, {"memory": "1 GB!"}, {"memory": -1}]
)
def test_bad_emulation_options(options):
    with pytest.raises(devir.Error, match="use a"), devir.emulate_cuda(**options):
        pass


def test_amounts_of_memory():
    assert [parse_bytes(each) for each in (7, "7", "1.5KiB", "2 gb")] == [7, 7, 1536, 2 * 10**9]


@pytest.mark.parametrize(("setting", "said"), [("2", "cuda:1  emulated GPU"), ("yes", "set it to a number")])
def test_the_devices_command_and_the_variable(setting, said):
    command = [sys.executable, "-c", "from devir.cli import main; main(['devices'])"]
    output = subprocess.check_output(command, env=os.environ | {"DEVIR_EMULATE_CUDA": setting}, text=True)
    assert output.startswith("cpu ") and said in output


def test_commands_say_that_the_gpus_are_emulated(gpus, tmp_path, capsys):
    saved, x = tmp_path / "saved.devir", tmp_path / "x.npy"
    layers("cuda:1", ["cuda:1"], "cuda:1").save(saved)
    np.save(x, data())
    assert main(["run", str(saved), str(x)]) == 0
    assert "emulated" in capsys.readouterr().err
    assert main(["bench", str(saved), str(x), "--calls=2", "--json"]) == 0
    assert '"emulated": true' in capsys.readouterr().out


def test_weights_are_a_snapshot_that_reaches_the_gpu_only_at_the_first_call(gpus):
    model, x = torch.nn.Linear(8, 8).requires_grad_(False), torch.from_numpy(data())
    expected, program = model(x), devir.compile(model, (x,), device="cuda:0")
    storage = weakref.ref(model.weight.zero_().untyped_storage())
    del model
    gc.collect()
    assert storage() is None and gpus.memory.used(0) == 0
    assert_close(program(x), expected)
