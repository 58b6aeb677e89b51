"""What runs when a compiled graph is called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from devir.frontend.dynamo.fallback import Function, announce
from devir.frontend.dynamo.results import OwningAdapter
from devir.frontend.dynamo.weights.packing import PackedPrograms
from devir.frontend.dynamo.weights.watching import Watch
from devir.runtime.errors import ArgumentError
from devir.runtime.program import Program


class ProgramCall:
    """The target of a node that runs a segment. Its arguments are as for `PackedPrograms`."""

    __name__ = "run_program"  # FX names a node after its target.

    def __init__(
        self,
        build: Callable[[Mapping[int, torch.Tensor]], Program],
        weights: Sequence[torch.Tensor],
        watch: Watch,
        first: Program,
    ) -> None:
        self.programs = PackedPrograms(lambda packed: _owning(build(packed)), weights, watch, _owning(first))
        self._is_bare = len(first.plan.results) == 1

    def __call__(self, arguments: list[Any], weights: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        results = self.programs(arguments, weights)
        return [results] if self._is_bare else results


def _owning(program: Program) -> Program:
    program._executor.adapters = dict.fromkeys(program.entries, OwningAdapter(len(program.plan.results)))
    return program


def strided(dense: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Not a view to autograd, which forbids writing to a view that a custom function has returned."""
    return dense.permute(order).detach()


@dataclass(frozen=True)
class Inference:
    """`compiled` stands for Dynamo's graph `original`. It has one program, or else it writes to no input."""

    compiled: fx.GraphModule
    original: fx.GraphModule
    is_whole: bool  # No op runs in PyTorch.

    def run(self, *inputs: Any) -> Any:
        return run_or_fall_back(self.compiled.forward, self.original, *inputs)


def run_or_fall_back(compiled: Function, original: fx.GraphModule, *inputs: Any) -> Any:
    try:
        return compiled(*inputs)
    except ArgumentError as error:
        # Dynamo does not always compile again when inputs begin to overlap, or a weight gets another
        # shape. A program refuses its arguments before it writes to any.
        announce("some calls", str(error))
    return original.forward(*inputs)
