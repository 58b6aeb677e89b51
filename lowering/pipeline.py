"""The passes that `devir.compile` runs, in order."""

from __future__ import annotations

from collections.abc import Sequence

from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass, Pipeline
from devir.lowering.host.builder import is_lowered
from devir.lowering.passes.host.check_faults import CheckFaults
from devir.lowering.passes.host.form_graphs import FormGraphs
from devir.lowering.passes.host.lower_to_host import LowerToHost
from devir.lowering.passes.host.overlap_copies import OverlapCopies
from devir.lowering.passes.host.plan_memory import PlanMemory
from devir.lowering.passes.host.schedule_streams import ScheduleStreams
from devir.lowering.passes.normalize.dedup_constants import DedupConstants
from devir.lowering.passes.normalize.inline_calls import InlineCalls
from devir.lowering.passes.normalize.replace_mul_tensor_with_mul_and_full import (
    ReplaceMulTensorWithMulAndFull,
)
from devir.lowering.passes.normalize.resolve_sizes import ResolveSizes
from devir.lowering.passes.normalize.simplify import Simplify
from devir.lowering.passes.normalize.unfuse import Unfuse
from devir.lowering.passes.precision.pack_quantized_weights import PackQuantizedWeights
from devir.lowering.passes.prepare.decompose import Decompose
from devir.lowering.passes.prepare.fuse import Fuse
from devir.lowering.passes.prepare.merge_products import MergeProducts
from devir.lowering.passes.prepare.prepare_layouts import PrepareLayouts
from devir.lowering.passes.prepare.recognize_attention import RecognizeAttention
from devir.lowering.passes.prepare.schedule_kernels import ScheduleKernels
from devir.lowering.passes.prepare.share_packed_weights import SharePackedWeights
from devir.lowering.placement_phase import placement_passes
from devir.runtime.device import Device


class Lower(Pipeline, name="lower"):
    """Runs the passes of `devir.compile`, which leave the host function and its kernels."""

    def passes(self, module: Module) -> list[Pass]:
        return pipeline(module, placement_passes())


def pipeline(module: Module, placement: Sequence[Pass]) -> list[Pass]:
    """What is left to do for `module`, which may come from any stage."""
    if has_host_functions(module):
        return [*planning(), *scheduling()]
    return [*before_placement(), *placement, *after_placement(), *planning(), *scheduling()]


def has_host_functions(module: Module) -> bool:
    return bool(module.functions()) and all(map(is_lowered, module.entries()))


def before_placement() -> list[Pass]:
    return [
        InlineCalls(),
        Unfuse(),
        ReplaceMulTensorWithMulAndFull(),
        ResolveSizes(),
        DedupConstants(),
        Simplify(),
        PackQuantizedWeights(),
    ]


def after_placement() -> list[Pass]:
    return [*fusing(), *generating()]


def fusing() -> list[Pass]:
    return [
        RecognizeAttention(),
        MergeProducts(),
        Decompose(),
        PrepareLayouts(),
        Simplify(),
        SharePackedWeights(),
        Fuse(),
    ]


def generating(streaming: tuple[Device, ...] = ()) -> list[Pass]:
    """`streaming` has the GPUs that cannot hold all their weights."""
    return [ScheduleKernels(streaming), LowerToHost()]


def planning() -> list[Pass]:
    """With a `memory_budget`, `--stream-weights` follows these."""
    return [OverlapCopies(), PlanMemory()]


def scheduling() -> list[Pass]:
    return [ScheduleStreams(), CheckFaults(), FormGraphs()]
