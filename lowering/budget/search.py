"""Lowers a module within budgets. Only lowering tells what a placement needs, so it tries them on copies."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from devir.dialect.graph import Graph
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.symbolic import sizes
from devir.lowering import pipeline
from devir.lowering.budget.demand import Demand
from devir.lowering.framework.passes import Pass
from devir.lowering.host.builder import is_lowered
from devir.lowering.passes.host.schedule_streams import ScheduleStreams
from devir.lowering.passes.host.stream_weights import StreamWeights
from devir.lowering.passes.place.elide_device_copies import ElideDeviceCopies
from devir.lowering.passes.place.gather_on_host import GatherOnHost, table_of
from devir.lowering.passes.place.spread_layers import SpreadLayers
from devir.runtime.device import CPU, Device


@dataclass(frozen=True)
class _Trial:
    module: Module
    demands: dict[Device, Demand]


@dataclass(frozen=True)
class Search:
    """`placement` is `placement_passes` with the user's arguments, which keywords override."""

    budgets: Mapping[Device, int]
    placement: Callable[..., list[Pass]]
    is_auto: bool
    run: Callable[[Module, Sequence[Pass]], None]

    def lower(self, module: Module) -> Module:
        if is_lowered(module.entry()):
            trial = self._measured(module, pipeline.planning())
        else:
            self.run(module, pipeline.before_placement())
            trial = self._automatic(module) if self.is_auto else self._placed(module, self.placement())
        if not self.is_auto and not any(demand.whole for demand in trial.demands.values()):
            names = ", ".join(map(str, self.budgets))
            warnings.warn(f"memory_budget has no effect: nothing runs on {names}; add device=", stacklevel=3)
        self.run(trial.module, [StreamWeights(_as_option(self.budgets)), ScheduleStreams()])
        return trial.module

    def _automatic(self, module: Module) -> _Trial:
        """The cost model's choice if one GPU holds everything, else layers on all that are large enough."""
        largest = max(self.budgets, key=self.budgets.__getitem__)
        if sum(data.nbytes for data in module.weights.values()) <= self.budgets[largest]:
            free = self._placed(module, self.placement(devices=[largest, CPU]))
            if all(free.demands[device].whole <= budget for device, budget in self.budgets.items()):
                return free
        single = self._placed(module, self.placement(device=largest))
        need = single.demands[largest]
        rooms = {
            device: budget - need.fixed for device, budget in self.budgets.items() if budget >= need.least
        }
        if len(rooms) > 1:
            passes = self.placement(devices=list(rooms), pinning=[SpreadLayers(_as_option(rooms))])
            spread = self._placed(module, passes)
            if all(spread.demands[device].least <= budget for device, budget in self.budgets.items()):
                return spread
        return single

    def _placed(self, module: Module, placement: Sequence[Pass]) -> _Trial:
        """A GPU that cannot hold everything leaves its tables on the host, unless that takes more memory."""
        module = module.clone()
        self.run(module, placement)
        with module.editing():
            graph = Graph(module.entry())
            with_tables = {node.type.device for node in graph.nodes() if table_of(graph, node)}
            weights = [node.type for node in graph.nodes() if isinstance(node.op, Weight)]

        @functools.cache
        def attempt(*hosted: Device) -> _Trial:
            first = [GatherOnHost(hosted), ElideDeviceCopies()] if hosted else []
            return self._measured(module.clone(), [*first, *pipeline.after_placement(), *pipeline.planning()])

        def is_pressed(device: Device) -> bool:
            held = sizes.example(sizes.total(each.nbytes for each in weights if each.device == device))
            return held > self.budgets[device] or attempt().demands[device].whole > self.budgets[device]

        def is_helped(device: Device) -> bool:
            least = attempt(*pressed).demands[device].least
            return least <= self.budgets[device] or least <= attempt().demands[device].least

        pressed = [device for device in self.budgets if device in with_tables and is_pressed(device)]
        return attempt(*filter(is_helped, pressed))

    def _measured(self, module: Module, passes: Sequence[Pass]) -> _Trial:
        self.run(module, passes)
        with module.editing():
            graph = Graph(module.entry())
            return _Trial(module, {device: Demand(graph, module, device) for device in self.budgets})


def _as_option(amounts: Mapping[Device, int]) -> dict[str, str]:
    return {str(device): str(nbytes) for device, nbytes in amounts.items()}
