import os
import re
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devir
from devir.dialect.mlir import ir
from devir.lowering.budget import staging
from devir.runtime import plan

from support.programs import random_program, run

GPU = "cuda:0"
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return (RANDOM.standard_normal(shape) / np.sqrt(shape[-2:][0])).astype("float32")


WEIGHTS, BIASES = normal(8, 128, 128), normal(8, 128)
TABLE = normal(2000, 128)


def mlp(most=8, device="cpu", layers=range(8)):
    b = devir.Builder()
    x = b.input("x", (b.size("n", max=most, example=2), 128), device=device)
    for n in layers:
        x = (x @ b.constant(WEIGHTS[n], name=f"w{n}") + b.constant(BIASES[n], name=f"b{n}")).tanh()
    return b.finish(x.to(device))


def check_mlp(program, rows, layers=range(8), convert=lambda x: x):
    x = expected = normal(rows, 128)
    for n in layers:
        expected = np.tanh(expected @ WEIGHTS[n] + BIASES[n])
    np.testing.assert_allclose(devir.tensor(program(convert(x)), "cpu").numpy(), expected, atol=1e-5)
    return program.profile(convert(x))


def smallest(module):
    with pytest.raises(devir.Error, match="too small") as refusal:
        devir.compile(module, device=GPU, memory_budget={GPU: 1})
    return int(re.search(r"the smallest that works is (\d+) bytes", str(refusal.value))[1])


@pytest.mark.parametrize("budget", [200_000, 400_000, 540_000])
def test_as_many_weights_as_fit_stay(budget):
    program = devir.compile(mlp(), (), None, None, GPU, None, {GPU: budget}, "insert", 1)
    with devir.emulate_cuda(1, budget):
        profiles = [check_mlp(program, rows) for rows in (1, 8, 8)]
    assert 0.8 * budget < profiles[-1].peak_bytes[GPU] <= budget
    streamed = sum(copy.nbytes for copy in program.explain().copies if "memory_budget" in copy.reason)
    assert streamed + program.explain().devices[GPU].weights == WEIGHTS.nbytes + BIASES.nbytes
    assert program.explain().devices[GPU].weights > 0.55 * budget


def test_a_budget_that_holds_everything_changes_nothing():
    assert devir.compile(mlp(), device=GPU, memory_budget={0: "1MiB"}).plan == (
        devir.compile(mlp(), device=GPU).plan
    )


def test_each_upload_is_queued_while_an_earlier_product_is_still_to_come():
    steps = devir.compile(mlp(), device=GPU, memory_budget={GPU: 300_000}).plan.flat_steps()
    uploads = {step.target: at for at, step in enumerate(steps) if isinstance(step, plan.Copy)}
    gaps = [
        sum(isinstance(each, plan.LibraryCall) for each in steps[uploads[step.routine.a.address] : at])
        for at, step in enumerate(steps)
        if isinstance(step, plan.LibraryCall) and step.routine.a.address in uploads
    ]
    assert len(gaps) > 4 and min(gaps[1:]) >= 1


@pytest.mark.parametrize("home", ["cpu", GPU])
def test_the_smallest_budget_works_at_the_largest_size(home):
    module = mlp(device=home, layers=[0, 1, 0])
    least = smallest(module)
    assert least < WEIGHTS[0].nbytes
    with pytest.raises(devir.Error, match=f"smallest that works is {least} "):
        devir.compile(module, device=GPU, memory_budget={GPU: least - 1})
    program = devir.compile(module, device=GPU, memory_budget={GPU: least})
    with devir.emulate_cuda(1, least):
        for rows in (0, 8, 3, 8):
            check_mlp(program, rows, [0, 1, 0], lambda x: devir.tensor(x.T.copy().T, home))


@pytest.mark.parametrize(
    ("left", "right", "weight_first"),
    [
        ((3, 64), (64, 501), False),
        ((2, 3, 64), (2, 64, 250), False),
        ((501, 64), (64, 3), True),
        ((2, 250, 64), (2, 64, 3), True),
        ((501, 64), (2, 64, 3), True),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_weight_larger_than_the_budget_is_cut(left, right, weight_first, dtype):
    operands, b = [normal(*left).astype(dtype), normal(*right).astype(dtype)], devir.Builder()
    weight, x = operands if weight_first else operands[::-1]
    values = [b.constant(weight, name="w"), b.input("x", x.shape, dtype, "cpu")]
    first, second = values if weight_first else values[::-1]
    budget = weight.nbytes * 3 // 4
    program = devir.compile(b.finish((first @ second).to("cpu")), device=GPU, memory_budget={GPU: budget})
    with devir.emulate_cuda(1, budget):
        got = program(x)
    expected = np.matmul(*(each.astype("float64") for each in operands))
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=4 * np.finfo(dtype).eps)


def test_a_table_larger_than_the_budget_is_read_on_the_host(tmp_path):
    b = devir.Builder()
    ids = b.input("ids", (5,), "int64", "cpu")
    module = b.finish((b.constant(TABLE, name="table").gather(ids) @ b.constant(WEIGHTS[0])).to("cpu"))
    for budget in (smallest(module), 200_000):
        devir.compile(module, device=GPU, memory_budget={GPU: budget}).save(tmp_path / "lookup.devir")
        program, ids = devir.load(tmp_path / "lookup.devir", {GPU: "cuda:1"}), np.array([7, 0, 1999, 7, 3])
        with devir.emulate_cuda(2, budget):
            np.testing.assert_allclose(program(ids), TABLE[ids] @ WEIGHTS[0], atol=1e-5)
            with pytest.raises(devir.Error, match="index out of range"):
                program(ids + 1)
        assert program.explain().devices["cuda:1"].budget == budget
    assert [copy.nbytes for copy in program.explain().copies] == [5 * 128 * 4] * 2


def test_kernels_that_read_several_streamed_weights():
    b, weights = devir.Builder(), normal(4, 3, 1024)
    x, expected = b.input("x", (1024,), device="cpu"), np.ones(1024, "float32")
    for scale, shift, gate in weights:
        with b.on(GPU):
            x = (x * b.constant(scale) + b.constant(shift)) * b.constant(gate[:1]) + b.constant(gate)
        with b.on("cpu"):
            x = -x
        expected = -((expected * scale + shift) * gate[:1] + gate)
    module = b.finish(x)
    for budget in (smallest(module), weights.nbytes):
        program = devir.compile(module, memory_budget={GPU: budget})
        with devir.emulate_cuda(1, budget):
            np.testing.assert_allclose(program(np.ones(1024, "float32")), expected, atol=1e-5)
        assert sum("no room" in copy.reason for copy in program.explain().copies) > 3


def test_threads_take_turns_within_the_budget():
    program, done = devir.compile(mlp(), device=GPU, memory_budget={GPU: 300_000}), []
    threads = [threading.Thread(target=lambda: done.append(check_mlp(program, 8))) for _ in range(4)]
    with devir.emulate_cuda(1, 300_000):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(done) == 4


@pytest.mark.parametrize(
    ("budgets", "layers"),
    [((320_000, 320_000), [4, 4]), ((450_000, 180_000), [6, 2]), ((300_000, 100, 300_000), [4, 0, 4])],
)
def test_auto_spreads_layers_by_the_room_on_each_gpu(budgets, layers, slow_cpu):
    program = devir.compile(mlp(), device="auto", memory_budget=dict(enumerate(budgets)))
    with devir.emulate_cuda(3, max(budgets)):
        profile = check_mlp(program, 8)
    products = [each.device for each in profile.kernels if "matmul" in each.kernel]
    assert products == [f"cuda:{gpu}" for gpu, count in enumerate(layers) for _ in range(count)]
    assert profile.copies == 3
    assert all(profile.peak_bytes.get(f"cuda:{gpu}", 0) <= budget for gpu, budget in enumerate(budgets))


def test_auto_streams_what_several_gpus_cannot_hold(slow_cpu):
    module, gpus = mlp(layers=range(4)), (GPU, "cuda:1")
    # A GPU keeps a layer whole or not at all, and there is no gain in streaming to two.
    for budget, used in (120_000, gpus), (60_000, gpus[:1]):
        program = devir.compile(module, device="auto", memory_budget=dict.fromkeys(gpus, budget))
        with devir.emulate_cuda(2, budget):
            assert {each.device for each in check_mlp(program, 8, range(4)).kernels} == set(used)


def test_an_unbounded_size_is_refused():
    with pytest.raises(devir.Error, match=r"size n \(dimension 0 of 'x'\) may be of any size.*max="):
        devir.compile(mlp(most=None), device=GPU, memory_budget={GPU: "1GiB"})


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ("2GiB", "give a dict"),
        ({"cpu": "1GiB"}, "is for GPUs"),
        ({"gpu": "1GiB"}, "memory_budget: "),
        ({"cuda": 1, 0: 2}, "names cuda:0 twice"),
        *(({GPU: amount}, "not an amount of memory") for amount in (-1, "lots", None, True, float("nan"))),
    ],
)
def test_bad_budgets(budget, message):
    with pytest.raises(devir.Error, match=message):
        devir.compile(mlp(), device=GPU, memory_budget=budget)


def test_a_budget_for_no_gpu_in_use_is_pointed_out():
    with pytest.warns(UserWarning, match="nothing runs on cuda:0"):
        check_mlp(devir.compile(mlp(), memory_budget={GPU: 0}), 2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DEVIR_TEST_PROGRAMS", "60")) // 10))
def test_random_programs_at_their_smallest_budget(seed):
    case = random_program(seed, ("cpu", GPU))
    with case.module.editing():
        bounds = ir.Attribute.parse("{m = {min = 1, max = 18, example = 6}, n = {min = 1, max = 9}}")
        case.module.entry().attributes["devir.symbols"] = bounds
    del case.calls[2:]  # It has a size of 0.
    least = smallest(case.module)
    program = devir.compile(case.module, device=GPU, memory_budget={GPU: least})
    with devir.emulate_cuda(1, least):
        case.check(lambda *arguments: [devir.tensor(each, "cpu") for each in run(program, *arguments)])
    assert all(max(each.in_use, default=0) <= each.peak_bytes for each in program.explain().devices.values())
    assert "srcdoc" in program._repr_html_()


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.data())
def test_any_room_from_the_tightest_up_is_kept(data):
    shapes = data.draw(st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 99)), min_size=1, max_size=6))
    cuttable = [[staging.Held(f"w{n}", size * lines, lines)] for n, (size, lines) in enumerate(shapes)]
    whole = [staging.Held(f"v{n}", size * lines) for n, (size, lines) in enumerate(shapes)]
    use = st.sampled_from(cuttable) | st.lists(st.sampled_from(whole), min_size=1, max_size=3, unique=True)
    uses = data.draw(st.lists(use, min_size=1, max_size=10))
    room = staging.tightest(uses).nbytes() + data.draw(st.integers(0, staging.whole_bytes(uses)))
    chosen = staging.choose(uses, room)
    assert chosen.nbytes() <= room
    assert all(piece.room > room - chosen.nbytes() for step in chosen.streamed() for piece in step)


def test_a_weight_that_two_entries_read_stays_before_one_that_is_read_twice_in_a_row():
    shared, repeated, other = (staging.Held(name, 4096 - 64 * at) for at, name in enumerate("abc"))
    chosen = staging.Staging.of([[shared], [other], [shared], [repeated], [repeated]], 4096, 1)
    chosen.fill(2 * 4096)
    assert [piece.weight for piece in chosen.resident] == [shared]
