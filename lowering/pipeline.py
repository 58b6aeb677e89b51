"""The passes that `devir.compile` runs, in order."""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect.module import Module
from devir.lowering.base import Pass
from devir.lowering.host import is_lowered
from devir.lowering.passes.decompose import Decompose
from devir.lowering.passes.dedup_constants import DedupConstants
from devir.lowering.passes.fuse import Fuse
from devir.lowering.passes.inline_calls import InlineCalls
from devir.lowering.passes.lower_to_host import LowerToHost
from devir.lowering.passes.overlap_copies import OverlapCopies
from devir.lowering.passes.plan_memory import PlanMemory
from devir.lowering.passes.prepare_layouts import PrepareLayouts
from devir.lowering.passes.replace_mul_tensor_with_mul_and_full import ReplaceMulTensorWithMulAndFull
from devir.lowering.passes.resolve_sizes import ResolveSizes
from devir.lowering.passes.schedule_streams import ScheduleStreams
from devir.lowering.passes.share_packed_weights import SharePackedWeights
from devir.lowering.passes.simplify import Simplify
from devir.lowering.passes.unfuse import Unfuse


def pipeline(module: Module, placement: Sequence[Pass]) -> list[Pass]:
    """What is left to do for `module`, which may come from any stage."""
    if is_lowered(module.entry()):
        return [*planning(), ScheduleStreams()]
    return [*before_placement(), *placement, *after_placement(), *planning(), ScheduleStreams()]


def before_placement() -> list[Pass]:
    return [
        InlineCalls(),
        Unfuse(),
        ReplaceMulTensorWithMulAndFull(),
        ResolveSizes(),
        DedupConstants(),
        Simplify(),
    ]


def after_placement() -> list[Pass]:
    return [
        Decompose(),
        PrepareLayouts(),
        Simplify(),
        SharePackedWeights(),
        Fuse(),
        LowerToHost(),
    ]


def planning() -> list[Pass]:
    """With a `memory_budget`, `--stream-weights` follows these."""
    return [OverlapCopies(), PlanMemory()]
