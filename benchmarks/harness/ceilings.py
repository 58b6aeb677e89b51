"""What this machine can do at best, from loops that do nothing else. A BLAS may be far from either limit."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from devir.lowering.backends.cpu.target import host_target

_I64, _F32 = ir.IntType(64), ir.FloatType()
_LANES = host_target().lanes()
_VECTOR = ir.VectorType(_F32, _LANES)
# Independent sums, enough to hide the latency of every multiply-add unit.
_CHAINS = host_target().registers * 3 // 4
# Prefetchers differ in how many streams they need to fill the bus.
_STREAMS = (1, 4, 8)
_READS_PER_STEP = 8
_TRIALS = 3

# Takes the builder, the data, the number of steps, the step, and a sum with its number; gives the new sum.
Update = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value, ir.Value, int], ir.Value]


def flop_rate(threads: int) -> float:
    """float32 operations a second."""
    steps, data = 1 << 22, np.zeros(_LANES, np.float32)
    seconds = _least_time(_multiply_add_loop(), [(data.ctypes.data, steps, 1)] * threads)
    return 2 * _LANES * _CHAINS * steps * threads / seconds


def bandwidth(threads: int, size: int) -> float:
    """Bytes a second in reading `size` bytes over and over, from whichever caches hold them."""
    step = _READS_PER_STEP * _LANES * 4
    # An odd count keeps the streams out of each other's cache sets.
    steps = size // (threads * step) | 1
    share = steps * step
    data = np.ones(share * threads + 64, np.uint8)
    start, passes = data.ctypes.data + -data.ctypes.data % 64, max(1, (256 << 20) // share)
    arguments = [(start + thread * share, steps, passes) for thread in range(threads)]
    return share * threads * passes / min(_least_time(_read_loop(count), arguments) for count in _STREAMS)


@functools.cache
def _multiply_add_loop() -> Any:
    def update(code: ir.IRBuilder, data: Any, steps: Any, step: Any, total: Any, number: int) -> Any:
        signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fma = code.module.declare_intrinsic(f"llvm.fmuladd.v{_LANES}f32", fnty=signature)
        return code.call(fma, [total, ir.Constant(_VECTOR, 0.5), ir.Constant(_VECTOR, 1.5)])

    return _loop(update, _CHAINS)


@functools.cache
def _read_loop(streams: int) -> Any:
    run = _READS_PER_STEP // streams

    def update(code: ir.IRBuilder, data: Any, steps: Any, step: Any, total: Any, number: int) -> Any:
        stream, within = divmod(number, run)
        group = code.add(code.mul(steps, _I64(stream)), step)
        index = code.add(code.mul(group, _I64(run)), _I64(within))
        return code.fadd(total, code.load(code.gep(data, [index])))

    return _loop(update, _READS_PER_STEP)


def _loop(update: Update, sums: int) -> Any:
    """Native `f(data, steps, passes)`, which updates each of its sums at every step of every pass."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_F32, [_VECTOR.as_pointer(), _I64, _I64]), "loop")
    data, steps, passes = function.args
    entry, body, between, end = (function.append_basic_block() for _ in range(4))
    code = ir.IRBuilder(entry)
    code.branch(body)

    code.position_at_end(body)
    step, done, totals = code.phi(_I64), code.phi(_I64), [code.phi(_VECTOR) for _ in range(sums)]
    updated = [update(code, data, steps, step, total, number) for number, total in enumerate(totals)]
    next_step = code.add(step, _I64(1))
    code.cbranch(code.icmp_signed("<", next_step, steps), body, between)

    code.position_at_end(between)
    next_done = code.add(done, _I64(1))
    code.cbranch(code.icmp_signed("<", next_done, passes), body, end)

    incoming = [(step, _I64(0), next_step, _I64(0)), (done, _I64(0), done, next_done)]
    # Sums that started equal would be merged.
    incoming += [(totals[n], ir.Constant(_VECTOR, float(n)), updated[n], updated[n]) for n in range(sums)]
    for phi, *values in incoming:
        for value, block in zip(values, (entry, body, between), strict=True):
            phi.add_incoming(value, block)

    code.position_at_end(end)
    total = functools.reduce(code.fadd, updated)
    code.ret(functools.reduce(code.fadd, (code.extract_element(total, _I64(n)) for n in range(_LANES))))
    return _compiled(module)


def _compiled(module: ir.Module) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(host_target().llvm_cpu, opt=3)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    function = signature(engine.get_function_address("loop"))
    function.engine = engine  # It owns the code.
    return function


def _least_time(function: Any, arguments: list[tuple[int, int, int]]) -> float:
    """Of running `function` once on each thread, all at once and each on a core of its own."""
    cores, barrier = sorted(os.sched_getaffinity(0)), threading.Barrier(len(arguments))

    def run(thread: int) -> tuple[float, float]:
        os.sched_setaffinity(0, {cores[thread % len(cores)]})
        barrier.wait()
        start = time.perf_counter()
        function(*arguments[thread])
        return start, time.perf_counter()

    with ThreadPoolExecutor(len(arguments)) as pool:
        trials = [list(zip(*pool.map(run, range(len(arguments))), strict=True)) for _ in range(_TRIALS)]
    return min(max(ends) - min(starts) for starts, ends in trials)
