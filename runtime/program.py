"""A compiled program, as its user calls it."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

from devir.runtime.call.convention import CallingConvention
from devir.runtime.call.pytree import LEAF
from devir.runtime.cpu.threads import thread_count
from devir.runtime.errors import Error
from devir.runtime.execute.executor import Executor
from devir.runtime.files import path_text, replacing
from devir.runtime.interop.libraries import KINDS
from devir.runtime.plan import Executable, Plan
from devir.runtime.report.profile import Profile, profile
from devir.runtime.saved import format

if TYPE_CHECKING:
    from devir.runtime.report.explanation import Explanation


class Program:
    """Takes PyTorch, NumPy, CuPy or devir tensors and returns the same kind. Threads may call it at once."""

    def __init__(
        self, executable: Executable, convention: CallingConvention | None = None, threads: int | None = None
    ) -> None:
        self.plan = executable.plan
        self.convention = convention or CallingConvention.of(self.plan)
        self.threads = thread_count(threads)
        self._stated_threads = None if threads is None else self.threads
        self._code = replace(executable, weights={})
        _check_convention(self.convention, self.plan)
        self._executor = Executor(executable, self.threads, KINDS[self.convention.kind])
        self._idle = self._executor.idle
        self._flat_count = self.convention.flat_count
        self._is_bare = self.convention.result == LEAF

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = not kwargs and len(args) == self._flat_count
        values = args if is_flat else self._flatten(args, kwargs)
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = None
        if lane is None:
            lane = self._executor.shared or self._executor.lane_for_calls()
        try:
            results = lane.run(values)
        finally:
            self._idle.append(lane)
        return results[0] if self._is_bare else self.convention.result.unflatten(iter(results))

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        values = self.convention.flatten(args, kwargs)
        for rule in self.convention.layouts:
            rule.check(self.plan.arguments[rule.position], values[rule.position])
        return values

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """The time, copies and memory of one warm run on these arguments."""
        with shared.vacated() if (shared := self._executor.shared) else contextlib.nullcontext():
            return profile(self._executor, self._flatten(args, kwargs))

    def explain(self) -> Explanation:
        """Where things run, and why each copy exists. It needs no GPU, and runs nothing."""
        from devir.runtime.report.explanation import Explanation

        return Explanation(self._code, self._executor.resident_bytes)

    def reset(self) -> None:
        """Give the program's state the values that it had when it was compiled."""
        self._executor.states.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `devir.load`. If that fails, a file that was at `path` stays as it was."""
        if self._code.cuda and not self._code.cuda.ptx:
            raise Error(f"cannot save a program that has no code for real GPUs: {self._code.cuda.no_ptx}")
        with replacing(path_text(path)) as stream:
            self._write(stream)

    def _write(self, stream: BinaryIO) -> None:
        self.convention.result.check_savable()
        format.write(stream, self._contents())

    def _contents(self) -> format.Contents:
        weights: Any = self._executor.weights.residents() | self._executor.states.snapshot()
        return format.Contents(replace(self._code, weights=weights), self.convention, self._stated_threads)

    def _flat(self) -> Program:
        """The same program, taking the plan's arguments in order and giving its results."""
        return Program(self._contents().executable, None, self._stated_threads)

    def __reduce__(self) -> Any:
        stream = io.BytesIO()
        self._write(stream)
        return _unpickle, (stream.getvalue(),)

    def _repr_html_(self) -> str | None:
        return self.explain()._repr_html_() if self._code.notes else None

    def __repr__(self) -> str:
        return f"<devir.Program {self.plan.name}{self.convention}>"


def _unpickle(data: bytes) -> Program:
    contents = format.read(io.BytesIO(data), "<pickled program>")
    return Program(contents.executable, contents.convention, contents.threads)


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
