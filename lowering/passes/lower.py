from __future__ import annotations

from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass, Pipeline
from devir.lowering.pipeline import pipeline
from devir.lowering.placement_phase import placement_passes


class Lower(Pipeline, name="lower"):
    """Runs the passes of `devir.compile`, which leave the host function and its kernels."""

    def passes(self, module: Module) -> list[Pass]:
        return pipeline(module, placement_passes())
