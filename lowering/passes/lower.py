from __future__ import annotations

from devir.dialect.module import Module
from devir.lowering.framework.manager import run_passes
from devir.lowering.framework.passes import Pass
from devir.lowering.pipeline import pipeline
from devir.lowering.placement.phase import placement_passes


class Lower(Pass, name="lower"):
    """Runs the passes of `devir.compile`, which leave the host function and its kernels."""

    def run(self, module: Module) -> None:
        run_passes(module, pipeline(module, placement_passes()))
