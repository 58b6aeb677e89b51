"""Programs and the compiler in long-lived processes."""

import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import devir

from support.saved_programs import IDS, ROOT, TABLE, check_lookup, lookup, python


def test_a_program_pickles_to_a_worker(program):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
        rows, _ = workers.submit(program, IDS, 3.0).result()
    np.testing.assert_array_equal(rows, TABLE[IDS] * 3)


def test_threads_compile_at_once():
    model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    expected = model(x)

    def compile_and_check(number):
        if number % 2:
            torch.testing.assert_close(devir.compile(model, (x,))(x), expected)
        else:
            check_lookup(devir.compile(lookup(TABLE + number)), table=TABLE + number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compile_and_check, range(6)))


def test_a_fork_beside_a_compiling_thread_can_compile_and_run():
    python("""
import devir, os, threading
from support.saved_programs import check_lookup, lookup
program = devir.compile(lookup())
busy = threading.Thread(target=lambda: [devir.compile(lookup()) for _ in range(2)])
busy.start()
if os.fork() == 0:
    check_lookup(program)
    check_lookup(devir.compile(lookup()))
    os._exit(0)
assert os.wait()[1] == 0""")


# Sends Ctrl-C at evenly spread calls of Python functions, among them those that MLIR calls back.
INTERRUPTS = """
import devir, itertools, signal
from support.saved_programs import check_lookup, lookup
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts ignoring it.
module = lookup()
program = devir.compile(module)

def calls_of(action, interrupt_at=None):
    calls = itertools.count()
    def trace(frame, event, _):
        if next(calls) == interrupt_at:
            signal.raise_signal(signal.SIGINT)
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return next(calls)

def interrupt(action, times):
    action()
    total = min(calls_of(action) for _ in range(2))
    for number in range(times):
        at = 20 + (total - 20) * number // (times + 1)
        try:
            made = calls_of(action, at)
        except KeyboardInterrupt:
            continue
        # Caches make some runs a little shorter, so the last few may end before their signal.
        assert 0.9 * total < made <= at, f"the interrupt at call {at} of {made} was lost"
    action()
"""


def test_ctrl_c_in_a_compile_or_a_call_leaves_the_process_usable():
    python(f"""{INTERRUPTS}
interrupt(lambda: devir.compile(module), 12)
check_lookup(devir.compile(module))
interrupt(lambda: check_lookup(program), 30)
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler""")


@pytest.mark.soak
def test_ctrl_c_anywhere_in_a_compile_from_pytorch():
    code = f"""{INTERRUPTS}
import torch
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.ones(2, 4)
expected = model(x)
interrupt(lambda: devir.compile(model, (x,)), 100)
assert torch.equal(model(x), expected) and model(x).requires_grad
torch.testing.assert_close(devir.compile(model, (x,))(x), expected)"""
    python(code, timeout=1800)


GROWTH = """
import ctypes, devir, gc, numpy as np
from support.saved_programs import TABLE, check_lookup, lookup

class Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]

def used():
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = Heap
    *_, mapped, _, _, allocated, _, _ = libc.mallinfo2().counts
    # Free room in the heap could hide a leak from the resident size.
    return np.array([int(open("/proc/self/statm").read().split()[1]) * 4096, mapped + allocated])

def growth(action, warm_up, times):
    for number in range(warm_up):
        action(number)
    before = used()
    for number in range(warm_up, warm_up + times):
        action(number)
    print(max(used() - before))
"""


@pytest.mark.soak
def test_memory_is_flat_over_100_000_calls():
    code = f"""{GROWTH}
program = devir.compile(lookup())
growth(lambda number: program(np.zeros(number % 1000, np.int64), float(number)), 2000, 100_000)"""
    assert int(python(code)) < 1 << 20


@pytest.mark.soak
@pytest.mark.parametrize(
    "cycle",
    [
        "check_lookup(devir.compile(lookup(TABLE + number)), table=TABLE + number)",
        "devir.compile((torch := __import__('torch')).nn.Linear(256, 256), (x := torch.ones(2, 256),))(x)",
    ],
    ids=["builder", "pytorch"],
)
def test_memory_is_flat_over_200_compiles(cycle, monkeypatch):
    monkeypatch.setenv("DEVIR_CACHE_SIZE", "0")
    # Python may put off collecting the cycles that hold a dropped MLIR context, which is no leak.
    code = f"{GROWTH}\ngrowth(lambda number: ({cycle}, gc.collect()), 20, 200)"
    assert int(python(code, timeout=1800)) < 4 << 20


@pytest.mark.torchrun
def test_each_rank_of_torchrun_takes_its_own_gpu():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rendezvous = ["--rdzv-backend=static", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    environment = os.environ | {"DEVIR_EMULATE_CUDA": "2", "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(
        [*command, ROOT / "examples/sharded_inference.py"], env=environment, text=True, timeout=600
    )
    assert printed.splitlines() == [
        "rank 0: 51 rows on cuda:0",
        "rank 1: 50 rows on cuda:1",
        "all 101 rows agree with PyTorch",
    ]
