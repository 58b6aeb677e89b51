from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.placement.layers.choice import Choice
from devir.lowering.placement.request import parse_budgets
from devir.lowering.placement.solver.cost_model import CostModel


class PlaceLayers(Pass, name="place-layers"):
    """Chooses, for the least time, which weights and state stay on GPUs, and where each entry reads them.

    Each entry of `rooms` is `device=amount`, for weights and state alone. A weight that does not stay is
    streamed or read on the CPU. It places the state and the open ops that read either, and
    `--assign-devices` then places the others. `calibration` is a file of figures for the cost model.
    """

    rooms: Mapping[str, str] = field(default_factory=dict)
    calibration: str = ""

    def run(self, module: Module) -> None:
        if rooms := parse_budgets(self.rooms):
            Choice(module, rooms, CostModel.load(self.calibration)).apply()
