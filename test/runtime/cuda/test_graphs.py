"""What a call launches and waits for, and how it lives with other code's captures. All on the fake CuPy."""

import collections
import ctypes
import functools
import gc
import pickle
import sys

import numpy as np
import pytest
import torch

import devir
from devir.runtime.cuda import machines
from devir.runtime.cuda.libraries.gemm import Gemm
from devir.runtime.errors import DeviceError, ExecutionError

from support import fake_cupy, fake_libcuda
from support.mixed_devices import assert_close, data, layers, layers_reference, rebuilt

GPU = "cuda:0"


@pytest.fixture
def gpus(monkeypatch):
    return fake_cupy.install(monkeypatch, sys.modules, memory=16 << 20)


@pytest.fixture
def cupy(gpus):
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(0), cupy.cuda.Stream(non_blocking=True):
        yield cupy


@pytest.fixture
def counts(gpus, monkeypatch):
    """How often each of the driver's methods was called."""
    driver, found = machines.machine().driver, collections.Counter()

    def counting(name, method, *args, **options):
        found[name] += 1
        return method(*args, **options)

    for name in (
        "launch",
        "call",
        "copy",
        "replay",
        "capture",
        "instantiate",
        "finish_event",
        "finish_stream",
    ):
        monkeypatch.setattr(driver, name, functools.partial(counting, name, getattr(driver, name)))
    return found


def has_run(address):
    return not np.isnan(ctypes.c_float.from_address(address).value)


@functools.cache
def _compiled(function, *types):
    b = devir.Builder()
    inputs = [b.input(f"x{at}", *each) for at, each in enumerate(types)]
    with b.on(GPU):
        return devir.compile(b.finish(function(*inputs).to(GPU)))


def product(a, b):
    return (a @ b).tanh() @ b


def products():
    """cuBLAS, which takes float64, reads both arguments and writes the result."""
    return rebuilt(_compiled(product, (("m", 8), "float64", GPU), ((8, 8), "float64", GPU)))


@functools.cache
def _tally():
    return devir.compile("""
    !t = tensor<8xf32, #devir.device<"cuda:0">>
    func.func @main(%x: !t, %sum: !t {devir.state}) -> (!t {devir.writes = 1}, !t) {
      %new = "devir.add"(%sum, %x) : (!t, !t) -> !t
      %0 = "devir.scan"(%new) {dim = 0} : (!t) -> !t
      return %new, %0 : !t, !t
    }""")


def tally():
    return rebuilt(_tally())


ONES, STEPS = np.ones(8, np.float32), np.arange(1, 9)


def check_products(program, cupy, seeds, rows=3):
    pairs = [(data(rows, seed).astype(float), data(8, seed).astype(float)) for seed in seeds]
    results = [program(*map(cupy.asarray, pair)) for pair in pairs]
    for (a, b), result in zip(pairs, results, strict=True):
        assert_close(cupy.asnumpy(result), np.tanh(a @ b) @ b)


def test_known_sizes_are_one_launch_and_no_wait_at_any_addresses(cupy, counts):
    program = products()
    check_products(program, cupy, range(2))
    counts.clear()
    check_products(program, cupy, range(2, 14))
    assert counts == {"replay": 12, "capture": 24, "call": 24}  # The calls are those that were captured.


def test_addresses_that_come_again_are_not_captured_again(cupy, counts, monkeypatch):
    program, b, result = products(), cupy.asarray(np.eye(8)), cupy.empty((3, 8), float)
    monkeypatch.setattr(cupy, "empty", lambda *_: result)
    inputs = [cupy.asarray(data(3, seed).astype(float)) for seed in range(2)]
    for turn in range(7):
        if turn == 3:
            counts.clear()
        assert_close(cupy.asnumpy(program(inputs[turn % 2], b)), np.tanh(data(3, turn % 2)))
    assert counts == {"replay": 4}


def test_a_call_from_the_cpu_is_one_launch_with_its_copies(cupy, counts):
    program = layers("cpu", [GPU] * 2, "cpu")
    for seed in range(3):
        counts.clear()
        assert_close(program(data(3, seed)), layers_reference(data(3, seed), 2))
    assert counts == {"replay": 1, "finish_event": 1}


def scaled_twice(x, first, second):
    return ((x * first).scan(0) * second).scan(1)


def test_scalars_that_are_read_on_the_host_do_not_cut_the_graph(cupy, counts):
    program = _compiled(scaled_twice, ((3, 8), "float32", GPU), *[((), "float32", "cpu")] * 2)
    for value in (1, 2, 3, 3, 4):
        counts.clear()
        result = program(cupy.asarray(data()), np.float32(value), np.float32(-value))
        assert_close(cupy.asnumpy(result) / -(value**2), data().cumsum(0).cumsum(1))
    assert counts == {"replay": 1}


def look_up(table, at):
    return table.gather(at).softmax(1).scan(0).scan(1)


def lookup():
    return rebuilt(_compiled(look_up, ((3, 8), "float32", GPU), ((2,), "int64", GPU)))


def test_a_call_waits_only_for_its_lookup(cupy, counts):
    program, table = lookup(), cupy.asarray(np.zeros((3, 8), np.float32))
    for _ in range(3):
        counts.clear()
        result = program(table, cupy.asarray(np.array([2, 0])))
        assert not has_run(result.data.ptr)
        assert_close(cupy.asnumpy(result), np.outer([1, 2], STEPS) / 8)
        launches, waits = (
            counts["launch"] + counts["replay"],
            counts["finish_event"] + counts["finish_stream"],
        )
        with pytest.raises(ExecutionError, match="out of range"):
            program(table, cupy.asarray(np.array([3, 0])))
    assert (launches, waits) == (2, 1)


def test_steps_with_nothing_to_do_are_not_in_the_graph(cupy, counts):
    program = products()
    check_products(program, cupy, range(3), rows=0)
    assert not any(counts[name] for name in ("launch", "call", "instantiate", "replay"))


def test_a_library_may_choose_other_kernels_for_other_addresses(cupy, counts, monkeypatch):
    program, enqueue = products(), Gemm.enqueue
    check_products(program, cupy, range(2))
    monkeypatch.setattr(Gemm, "enqueue", lambda *args: [enqueue(*args) for _ in range(2)])
    check_products(program, cupy, range(2, 5))
    assert (counts["instantiate"], counts["replay"]) == (2, 4)


def test_another_threads_synchronize_costs_only_that_calls_graph(cupy, counts, monkeypatch):
    program, enqueue = products(), Gemm.enqueue

    def interrupted(*args):
        if machines.machine().driver.capture_of(args[-1]):
            with pytest.raises(fake_libcuda.CUDARuntimeError):
                cupy.cuda.runtime.deviceSynchronize()
        enqueue(*args)

    for replays in (0, 2):  # while the graph is built, and while it is changed
        with monkeypatch.context() as patch:
            patch.setattr(Gemm, "enqueue", interrupted)
            check_products(program, cupy, range(2))
        assert counts["replay"] == replays
        check_products(program, cupy, range(2))
    assert counts["replay"] == 4


def test_state_is_saved_reset_and_profiled_after_calls_that_did_not_wait(cupy):
    program, x = tally(), cupy.asarray(ONES)
    assert not has_run([program(x) for _ in range(3)][-1].data.ptr)
    assert_close(cupy.asnumpy(pickle.loads(pickle.dumps(program))(x)), 4 * STEPS)
    program(x)
    program.profile(x)
    assert_close(cupy.asnumpy(program(x)), 5 * STEPS)
    program(x)
    program.reset()
    assert_close(cupy.asnumpy(program(x)), STEPS)
    program(x)
    with devir.emulate_cuda(1):
        assert_close(program(devir.tensor(ONES, GPU)), 3 * STEPS)


def test_a_devir_result_may_be_read_dropped_and_passed_on_before_it_is_computed(cupy):
    program = layers(GPU, [GPU], GPU)
    x, once = devir.tensor(data(), GPU), layers_reference(data(), 1)
    assert not has_run(program(x).address)
    assert_close(program(x), once)
    assert_close(program(program(devir.tensor(data(), GPU))), layers_reference(once, 1))
    assert_close(program(x).to("cuda:1"), once)
    assert_close(cupy.asnumpy(cupy.from_dlpack(program(x))), once)


def test_a_call_waits_if_an_unknown_library_holds_its_argument(cupy):
    exported = devir.tensor(data(), GPU)
    cupy.from_dlpack(exported)
    program = layers(GPU, [GPU], GPU)
    results = []
    for x in (exported, devir.from_dlpack(cupy.asarray(data()))):
        results.append(program(x))
        assert has_run(results[-1].address)


def captured(cupy, call):
    """In the mode that PyTorch uses, in which allocating or waiting invalidates the capture."""
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture(fake_libcuda.GLOBAL)
    try:
        result = call()
    finally:
        graph = stream.end_capture()
    return result, graph


@pytest.mark.parametrize("warm_calls", [0, 3])
def test_a_captured_call_stays_right_as_the_arena_grows(cupy, warm_calls):
    program, a, b = products(), cupy.asarray(np.zeros((3, 8))), cupy.asarray(np.eye(8))
    check_products(program, cupy, range(warm_calls))
    result, graph = captured(cupy, lambda: program(a, b))
    for seed, rows in enumerate((3, 200, 900)):
        a[...] = cupy.asarray(data(3, seed).astype(float))
        graph.launch()
        with cupy.cuda.Stream(non_blocking=True):
            check_products(program, cupy, range(2), rows)
        assert_close(cupy.asnumpy(result), np.tanh(data(3, seed)))


def test_replays_take_their_turn_with_calls_and_resets(cupy):
    program, x = tally(), cupy.asarray(ONES)
    with cupy.cuda.Stream(non_blocking=True):
        (_, result), graph = captured(cupy, lambda: [program(x), program(x)])
    graph.launch()
    with cupy.cuda.Stream(non_blocking=True):
        assert_close(cupy.asnumpy(program(x)), 3 * STEPS)
    graph.launch()
    program.reset()
    graph.launch()
    assert_close(cupy.asnumpy(result), 2 * STEPS)


def test_calls_in_two_branches_of_a_capture_take_turns(cupy):
    program, x, runtime = tally(), cupy.asarray(ONES), cupy.cuda.runtime
    origin, event = cupy.cuda.get_current_stream(), runtime.eventCreateWithFlags(2)

    def branches():
        runtime.eventRecord(event, origin.ptr)
        first = program(x)
        with cupy.cuda.Stream(non_blocking=True) as branch:
            runtime.streamWaitEvent(branch.ptr, event)
            result = program(x)
            runtime.eventRecord(event, branch.ptr)
        runtime.streamWaitEvent(origin.ptr, event)
        return first, result

    (_, result), graph = captured(cupy, branches)
    graph.launch()
    assert_close(cupy.asnumpy(result), 2 * STEPS)


def test_a_call_that_streams_its_weights_can_be_captured(cupy):
    b, weights = devir.Builder(), np.random.default_rng(0).normal(size=(6, 64, 64)).astype(np.float32) / 8
    y = b.input("x", (3, 64), device=GPU)
    for weight in weights:
        y = (y @ b.constant(weight)).tanh()
    program = devir.compile(b.finish(y.to(GPU)), device=GPU, memory_budget={GPU: 60_000})
    x = cupy.asarray(expected := np.tile(data(), 8))
    result, graph = captured(cupy, lambda: program(x))
    for _ in range(2):
        graph.launch()
        program(x)
    assert program.explain().copies
    assert_close(cupy.asnumpy(result), functools.reduce(lambda x, w: np.tanh(x @ w), weights, expected))


def test_a_call_that_cannot_be_captured_says_why_and_leaves_the_capture_valid(cupy):
    x, at, program = cupy.asarray(data()), cupy.asarray(np.array([0, 1])), layers(GPU, [GPU], GPU)
    b = devir.tensor(np.eye(8), GPU)

    def calls():
        for refused, arguments, why in (
            (lookup(), (x, at), "must wait to see whether the op at"),
            (layers(GPU, [GPU], "cpu"), (x,), "runs on the CPU"),
            (layers(GPU, ["cuda:1"], GPU), (x,), "several GPUs"),
            (products(), (cupy.empty((3, 8), float), b), "several libraries"),
        ):
            with pytest.raises(DeviceError, match=f"cannot be part of a graph capture: .*{why}"):
                refused(*arguments)
        with pytest.raises(devir.Error, match="expected"):
            program(at)
        return program(x)

    result, graph = captured(cupy, calls)
    graph.launch()
    assert_close(cupy.asnumpy(result), layers_reference(data(), 1))


def test_what_is_dropped_during_a_capture_is_freed_and_leaves_it_valid(gpus, cupy):
    held = [products(), devir.tensor(data(), GPU)]
    with cupy.cuda.Stream(non_blocking=True):
        held[0](cupy.asarray(np.eye(8)), cupy.asarray(np.eye(8)))
    captured(cupy, lambda: (held.clear(), gc.collect(0)))
    assert [kind for kind, _ in gpus.objects if kind in ("memory", "pinned", "module")] == ["memory"]


def test_a_destructor_that_fails_warns(gpus, cupy, monkeypatch):
    def failing(*_):
        raise fake_libcuda.CUDARuntimeError(700)

    monkeypatch.setattr(gpus, "free", failing)
    with pytest.warns(RuntimeWarning, match="could not release .* cudaError700"):
        devir.tensor(data(), GPU)


@pytest.mark.parametrize("holder", ["cupy", "torch", "cublas"])
def test_spare_memory_is_released_before_running_out(gpus, cupy, monkeypatch, holder):
    in_torch = []
    monkeypatch.setattr(torch.cuda, "empty_cache", in_torch.clear)
    if holder == "cublas":
        check_products(products(), cupy, [0])
    else:
        (gpus.pool if holder == "cupy" else in_torch).append(gpus.emulator.allocate(4 << 20, False))
    assert devir.tensor(np.ones(13 << 20, np.uint8), GPU).numpy().all()
