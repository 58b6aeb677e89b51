"""Runs GPU kernels on the host, with every access, barrier and warp-wide instruction checked."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from devir.runtime.cpu.linker import Library
from devir.runtime.cuda.driver.interface import Geometry
from devir.runtime.cuda.emulator import state, traffic, version_1
from devir.runtime.cuda.emulator.host_code import STATE, load_kernel
from devir.runtime.cuda.emulator.state import Failure, State
from devir.runtime.errors import ExecutionError
from devir.runtime.plan import CudaCode

_RESUME = ctypes.CFUNCTYPE(None)
# Optimizing a kernel takes longer than a launch within these limits does without.
_FEW_BLOCKS, _FEW_BYTES = 128, 1 << 20
# Not a multiple of a page, so that the stacks' tops fall in different sets of the cache.
_STACK_WORDS = ((1 << 20) + 1088) // 8
# The most that `switch` takes from a stack, on any host, and the sizes of copies.ll's %Queue and a log's row.
_SAVED_WORDS, _QUEUE_WORDS, _LOG_WORDS = 20, 3 + 6 * state.MAX_COPIES, 6

_running = threading.Lock()
os.register_at_fork(after_in_child=_running._at_fork_reinit)  # type: ignore[attr-defined]


class Kernels:
    """The kernels of one program. Each is compiled for the host at its first launch."""

    def __init__(self, code: CudaCode) -> None:
        self._code = code
        self._libraries: dict[tuple[str, int], Library] = {}

    @functools.cached_property
    def _sources(self) -> dict[str, tuple[str, int]]:
        """Each kernel's LLVM IR, and the bytes of its static shared memory."""
        sources = {name: (text.decode(), 0) for name, text in self._code.emulated.items()}
        for module in self._code.version_1_ir:
            sources |= version_1.instrument(module.decode())
        return sources

    def launch(
        self,
        kernel: str,
        geometry: Geometry,
        parameters: Sequence[int],
        buffers: Sequence[tuple[int, int]],
        written: int = 1,
    ) -> None:
        """Run every thread to its end. `parameters` are 64-bit words, and the fault word's address is first.

        `buffers` are the address and size in bytes of the leading parameters: the fault word, the `written`
        results, then the inputs. Raises ExecutionError for an access outside them, or anything else that a
        GPU forbids.
        """
        if kernel not in self._sources:
            raise ExecutionError(f"the program has no GPU kernel named {kernel!r}; compile it again")
        source, static_bytes = self._sources[kernel]
        shared_bytes = static_bytes + geometry.shared_bytes
        if geometry.threads % state.WARP or not 0 <= shared_bytes <= state.MAX_SHARED_BYTES:
            raise ExecutionError(
                f"kernel {kernel} has {geometry.threads} threads and {shared_bytes} bytes of shared memory, "
                f"but an emulated GPU needs whole warps and at most {state.MAX_SHARED_BYTES} bytes"
            )
        is_small = geometry.blocks <= _FEW_BLOCKS and sum(size for _, size in buffers) <= _FEW_BYTES
        level = 0 if is_small else 1
        words = [state.tagged(1 + at) for at in range(len(buffers))] + list(parameters[len(buffers) :])
        with _running:
            if (kernel, level) not in self._libraries:
                self._libraries[kernel, level] = load_kernel(kernel, source, level)
            library = self._libraries[kernel, level]
            regions = [(_scratch("shared", state.MAX_SHARED_BYTES // 8).ctypes.data, shared_bytes), *buffers]
            arrays = np.array([word % 2**64 for word in words], np.uint64), np.array(regions, np.int64)
            ctypes.memset(ctypes.addressof(STATE), 0, State.stacks.offset)
            STATE.parameters, STATE.regions = (array.ctypes.data for array in arrays)
            STATE.kernel, STATE.blocks, STATE.threads = library[kernel], geometry.blocks, geometry.threads
            STATE.global_regions, STATE.first_input = len(buffers), 2 + written
            _start_threads(library["run_thread"])
            _run(_RESUME(library["resume"]))
            if STATE.error:
                where = f"kernel {kernel}, block {STATE.block}, thread {STATE.thread}"
                raise ExecutionError(f"on an emulated GPU, {where}: {_describe(regions)}")


@functools.cache
def _scratch(purpose: str, words: int) -> NDArray[np.int64]:
    """Memory that all launches use in turn. Only the pages that they touch take room."""
    pages = mmap.mmap(-1, 8 * words, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.int64)


def _start_threads(entry: int) -> None:
    threads = STATE.threads
    stacks = _scratch("stacks", threads * _STACK_WORDS).reshape(threads, _STACK_WORDS)
    # Wherever `switch` looks for the address to return to, it finds the entry.
    stacks[:, -_SAVED_WORDS:] = entry
    first = stacks[0, -_SAVED_WORDS:].ctypes.data
    STATE.stacks[:threads] = range(first, first + stacks.nbytes, 8 * _STACK_WORDS)
    STATE.queues = _scratch("queues", state.MAX_THREADS * _QUEUE_WORDS).ctypes.data


def _run(resume: Callable[[], object]) -> None:
    launches = traffic.LAUNCHES.get()
    if launches is None:
        resume()
        return
    log = _scratch("log", state.LOG_ROWS * _LOG_WORDS).reshape(-1, _LOG_WORDS)
    STATE.log, conflicts = log.ctypes.data, 0
    while not STATE.error and STATE.block < STATE.blocks:
        resume()
        # The lanes of a warp that is between two meetings have yet to make their accesses, so its rows stay,
        # unless they are all that there is room for.
        rows = log[: STATE.log_length]
        whole = int(np.searchsorted(rows[:, 0], STATE.meetings)) or len(rows)
        conflicts += traffic.bank_conflicts(rows[:whole])
        STATE.log_length -= whole
        log[: STATE.log_length] = rows[whole:]
    launches.append(traffic.Traffic(STATE.global_bytes, conflicts))


def _describe(regions: Sequence[tuple[int, int]]) -> str:
    failure, detail, other_detail = Failure(STATE.error), STATE.detail, STATE.other_detail
    if failure is Failure.RACE:
        return f"it races with another thread for byte {detail} of shared memory; a barrier is missing"
    if failure is Failure.DIVERGENCE:
        here, there = (
            "a barrier" if place > 0 else "a warp-wide instruction" if place < 0 else "the end"
            for place in (detail, other_detail)
        )
        return (
            f"it reached {here}, while others wait at {'another' if here == there else there}; they diverged"
        )
    if failure is Failure.BAD_COPY:
        if detail > other_detail:
            return f"an asynchronous copy of {other_detail} bytes is told to read {detail}"
        return f"it has more than {state.MAX_COPIES} asynchronous copies pending; a wait is missing"
    access = f"a {'write' if other_detail < 0 else 'read'} of {abs(other_detail)} bytes"
    tag, offset = divmod(detail % 2**64, 1 << state.TAG_SHIFT)
    if not 1 <= tag <= len(regions):
        return f"{access} at {detail % 2**64:#x} is out of bounds of all its buffers"
    (base, size), offset = regions[tag - 1], offset - state.BIAS
    names = ["shared memory", "the fault word", *["its result"] * (STATE.first_input - 2)]
    name = names[tag - 1] if tag <= len(names) else f"its input {tag - 1 - len(names)}"
    problem = {
        Failure.OUT_OF_BOUNDS: "is out of bounds",
        Failure.WRONG_SPACE: "is in the wrong kind of memory for its instruction",
        Failure.MISALIGNED: "is misaligned",
        Failure.READ_ONLY: "is to a buffer that it may only read",
    }[failure]
    return f"{access} at {base + offset:#x} {problem}: that is offset {offset} of {name}, of {size} bytes"
