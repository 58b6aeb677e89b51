"""Runs the entries of a program on flat lists of arguments."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from devir.runtime.call.mutation import call_writing, mutates
from devir.runtime.device import CPU, Device
from devir.runtime.errors import Error, ExecutionError
from devir.runtime.execute.backend import Run
from devir.runtime.execute.context import CallContext, Runner
from devir.runtime.execute.installation import Installation
from devir.runtime.execute.state import States
from devir.runtime.execute.weights import Resident, Weights
from devir.runtime.interop.adapter import Adapter
from devir.runtime.plan import Allocate, Arena, Executable, Launch, Plan, ReadScalar, State, View, Weight


class _Entries(dict[str, Run]):
    """The way to run each entry in one context, made on first use."""

    def __init__(self, context: CallContext, adapters: Mapping[str, Adapter]) -> None:
        self.context, self._adapters = context, adapters
        installation = context.installation
        self.is_current = installation.is_current if installation.allocators else None

    def __missing__(self, name: str) -> Run:
        plan = next(each for each in self.context.installation.executable.entries if each.name == name)
        run = Runner(plan, self.context, self._adapters[name]).guarded()
        self[name] = functools.partial(call_writing, plan.arguments, run) if mutates(plan) else run
        return self[name]


class Executor:
    """Owns what the entries share: weights, state, and the contexts that no call is using."""

    def __init__(
        self,
        executable: Executable,
        saved: Mapping[str, Resident],
        threads: int,
        adapters: Mapping[str, Adapter],
    ) -> None:
        for plan in executable.entries:
            _check(plan)
        self.executable = replace(executable, weights={})
        self.threads, self.adapters = threads, adapters
        self.weights = Weights(executable.entries, executable.weights, threads)
        self.states = States(executable.entries, self.weights, saved)
        # State is there only once, and a budget has room for only one context.
        self.takes_turns = bool(self.states.declared or executable.budgets)
        # Popping and appending are atomic, so a call takes no lock.
        self.idle: list[_Entries] = []
        self._installation: Installation | None = None
        self._lock = threading.Lock()
        _executors.add(self)

    @property
    def resident_bytes(self) -> dict[Device, int]:
        """The memory that weights and state take on each device."""
        totals = self.weights.nbytes
        for state in self.states.declared.values():
            totals[state.device] = totals.get(state.device, 0) + state.nbytes
        return totals

    def run(self, name: str, values: Sequence[Any]) -> list[Any]:
        try:
            entries = self.idle.pop()
        except IndexError:
            entries = None
        if entries is None or (entries.is_current and not entries.is_current()):
            entries = _Entries(self._new_context(), self.adapters)
        try:
            return entries[name](values)
        finally:
            self.idle.append(entries)

    def run_in_turn(self, name: str, values: Sequence[Any]) -> list[Any]:
        with self.states.lock:
            return self.run(name, values)

    @contextlib.contextmanager
    def borrowed_context(self) -> Iterator[CallContext]:
        """One that no call uses during the block. `run` does the same, without the cost of a block."""
        entries = None
        with contextlib.suppress(IndexError):
            entries = self.idle.pop()
        if entries is None or (entries.is_current and not entries.is_current()):
            entries = _Entries(self._new_context(), self.adapters)
        try:
            yield entries.context
        finally:
            self.idle.append(entries)

    def _new_context(self) -> CallContext:
        """Devices are first needed here, so that a program can be compiled on a machine that lacks them."""
        with self._lock:
            if self._installation is None or not self._installation.is_current():
                self._installation = Installation(self.executable, self.weights, self.states)
            installation = self._installation
        context = CallContext(installation, self.threads)
        if self.states.declared:
            self.states.sessions = list(context.sessions.values())
        return context

    def _after_fork(self) -> None:
        self.idle.clear()  # They point to a pool whose threads stayed in the parent.
        self.states.lock, self.states.sessions = threading.RLock(), []
        self._lock = threading.Lock()


def _check(plan: Plan) -> None:
    returned = sorted(result.slot for result in plan.results if result.device is not None)
    if returned != sorted(step.slot for step in plan.steps if isinstance(step, Allocate)):
        raise Error(f"the plan of '{plan.name}' is not valid: it must return each allocation exactly once")
    # No driver sees what the host reads, and a GPU's address would crash it.
    places: dict[int, Device | None] = {argument.slot: argument.device for argument in plan.arguments}
    for part in (*plan.bindings, *plan.steps):
        if isinstance(part, View):
            places[part.slot] = places.get(part.arena)
        elif isinstance(part, Allocate | Arena | State | Weight):
            places[part.slot] = part.device
        elif isinstance(part, ReadScalar) or (isinstance(part, Launch) and part.device.is_cpu):
            for slot in part.arguments if isinstance(part, Launch) else (part.source,):
                if places.get(slot) not in (None, CPU):
                    raise ExecutionError(
                        f"'{plan.name}' gives the CPU a buffer on {places[slot]}; copy it to the CPU first"
                    )


_executors: weakref.WeakSet[Executor] = weakref.WeakSet()


def _after_fork() -> None:
    for executor in _executors:
        executor._after_fork()


os.register_at_fork(after_in_child=_after_fork)
