"""A compiled program, as its user calls it."""

from __future__ import annotations

import io
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

from devir.runtime.call.convention import CallingConvention
from devir.runtime.call.pytree import LEAF
from devir.runtime.cpu.threads import thread_count
from devir.runtime.errors import ArgumentError, Error
from devir.runtime.execute.executor import Executor
from devir.runtime.files import path_text, replacing
from devir.runtime.interop.libraries import KINDS
from devir.runtime.plan import CudaCode, Plan, default_entry
from devir.runtime.report.profile import Profile, profile
from devir.runtime.saved import format
from devir.runtime.saved.format import Contents

if TYPE_CHECKING:
    from devir.runtime.report.explanation import Explanation


class UnknownEntry(ArgumentError, KeyError):
    __str__ = ArgumentError.__str__  # A KeyError would quote the message.


class Program:
    """Takes PyTorch, NumPy, CuPy or devir tensors and returns the same kind. Threads may call it at once.

    `program[name]` is the same program, with the same weights and state, turned to one of its `entries`.
    """

    __iter__ = None  # Python would otherwise try `program[0]`.

    def __init__(self, contents: Contents) -> None:
        self._plans = {plan.name: plan for plan in contents.executable.entries}
        self._conventions = {
            name: contents.conventions.get(name) or CallingConvention.of(plan)
            for name, plan in self._plans.items()
        }
        for name, plan in self._plans.items():
            _check_convention(self._conventions[name], plan)
        self.threads = thread_count(contents.threads)
        self._stated_threads = None if contents.threads is None else self.threads
        adapters = {name: KINDS[convention.kind] for name, convention in self._conventions.items()}
        self._executor = executor = Executor(contents.executable, contents.states, self.threads, adapters)
        self._run = executor.run_in_turn if executor.takes_turns else executor.run
        self._chosen: str | None = None
        self._whole: Program | None = None
        self._shortcuts: dict[str | None, tuple[int | None, bool]] = {
            name: (each.flat_count, each.result == LEAF) for name, each in self._conventions.items()
        }
        self._turn_to(default_entry(self._plans))

    def _turn_to(self, name: str | None) -> None:
        self._name: Any = name
        self._flat_count, self._is_bare = self._shortcuts.get(name, (None, False))

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(self._plans)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> Program:
        if name not in self:
            raise UnknownEntry(f"the program has no entry {name!r}; it has {self._listed()}")
        # It is not kept, since a cycle would hold the program's memory until the next garbage collection.
        entry = object.__new__(type(self))
        entry.__dict__ = vars(self).copy()
        entry._chosen, entry._whole = name, self._whole or self
        entry._turn_to(name)
        return entry

    def _listed(self) -> str:
        return ", ".join(map(repr, self._plans))

    @property
    def plan(self) -> Plan:
        if self._name is None:
            raise ArgumentError(
                f"the program has the entries {self._listed()}, and none is 'forward' or 'main'; "
                f"choose one, as in program[{self.entries[0]!r}]"
            )
        return self._plans[self._name]

    @property
    def convention(self) -> CallingConvention:
        return self._conventions[self.plan.name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = not kwargs and len(args) == self._flat_count
        results = self._run(self._name, args if is_flat else self._flatten(args, kwargs))
        return results[0] if self._is_bare else self._conventions[self._name].result.unflatten(iter(results))

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        convention = self.convention
        values = convention.flatten(args, kwargs)
        for rule in convention.layouts:
            rule.check(self.plan.arguments[rule.position], values[rule.position])
        return values

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """The time, copies and memory of one warm run on these arguments."""
        return profile(self._executor, self.plan, self._flatten(args, kwargs))

    def explain(self) -> Explanation:
        """Where things run, and why each copy exists. It needs no GPU, and runs nothing."""
        from devir.runtime.report.explanation import Explanation

        plans = [plan for name, plan in self._plans.items() if self._chosen in (None, name)]
        return Explanation(plans, self._executor.executable.budgets, self._executor.resident_bytes)

    def reset(self) -> None:
        """Give the program's state the values that it had when it was compiled."""
        self._executor.states.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all entries to one file, for `devir.load`. If that fails, an old file stays as it was."""
        cuda = self._executor.executable.code.get("cuda")
        if isinstance(cuda, CudaCode) and not cuda.ptx:
            raise Error(f"cannot save a program that has no code for real GPUs: {cuda.no_ptx}")
        with replacing(path_text(path)) as file:
            self._write(file)

    def _write(self, file: BinaryIO) -> None:
        for convention in self._conventions.values():
            convention.result.check_savable()
        format.write(file, self._contents())

    def _contents(self) -> Contents:
        weights: Any = self._executor.weights.residents()
        executable = replace(self._executor.executable, weights=weights)
        return Contents(executable, self._conventions, self._stated_threads, self._executor.states.snapshot())

    def _flat(self) -> Program:
        """The same program, with entries that take their plans' arguments in order and give their results."""
        flat = Program(replace(self._contents(), conventions={}))
        return flat if self._chosen is None else flat[self._chosen]

    def __reduce__(self) -> Any:
        if self._whole is not None:  # Entries that are pickled together then still share their state.
            return operator.getitem, (self._whole, self._chosen)
        file = io.BytesIO()
        self._write(file)
        return _unpickle, (file.getvalue(),)

    def _repr_html_(self) -> str | None:
        return self.explain()._repr_html_() if all(plan.examples for plan in self._plans.values()) else None

    def __repr__(self) -> str:
        shown = (f"{name}{each}" for name, each in self._conventions.items() if self._chosen in (None, name))
        return f"<devir.Program {', '.join(shown)}>"


def _unpickle(data: bytes) -> Program:
    """Stored pickles name this function."""
    return Program(format.read(io.BytesIO(data), "<pickled program>"))


def _check_convention(convention: CallingConvention, plan: Plan) -> None:
    leaves = sum(parameter.tree.leaves for parameter in convention.parameters), convention.result.leaves
    if leaves != (len(plan.arguments), len(plan.results)):
        raise Error(
            f"the calling convention has {leaves[0]} inputs and {leaves[1]} outputs, "
            f"but '{plan.name}' has {len(plan.arguments)} and {len(plan.results)}"
        )
    if len({parameter.name for parameter in convention.parameters}) < len(convention.parameters):
        raise Error(f"two arguments of '{plan.name}{convention}' have the same name; rename one")
    if convention.kind not in KINDS:
        raise Error(f"unknown kind of tensor {convention.kind!r}; use one of {', '.join(KINDS)}")
