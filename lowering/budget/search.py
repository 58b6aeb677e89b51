"""Lowers a module within budgets. Only lowering tells what a placement needs, so it tries them on copies."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from devir.dialect.graph import Graph
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.symbolic import sizes
from devir.lowering import pipeline
from devir.lowering.budget.demand import Demand
from devir.lowering.framework.passes import Pass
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
        if pipeline.has_host_functions(module):
            trial = self.measured(module, pipeline.planning())
        else:
            self.run(module, pipeline.before_placement())
            trial = self._automatic(module) if self.is_auto else self._placed(module, self.placement())
        if not self.is_auto and not any(demand.whole for demand in trial.demands.values()):
            names = ", ".join(map(str, self.budgets))
            warnings.warn(f"memory_budget has no effect: nothing runs on {names}; add device=", stacklevel=3)
        self.run(trial.module, [StreamWeights(_as_option(self.budgets)), *pipeline.scheduling()])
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
        module = module.clone()
        self.run(module, placement)
        return _Tables(self, module).best()

    def generated(self, fused: Module) -> _Trial:
        """A GPU that cannot hold everything gets products that can be cut, unless those take more memory."""
        fast = self.measured(fused.clone(), [*pipeline.generating(), *pipeline.planning()])
        full = tuple(device for device, budget in self.budgets.items() if fast.demands[device].whole > budget)
        if not full:
            return fast
        cut = self.measured(fused, [*pipeline.generating(full), *pipeline.planning()])
        is_worse = any(
            cut.demands[device].least > max(self.budgets[device], fast.demands[device].least)
            for device in full
        )
        return fast if is_worse else cut

    def measured(self, module: Module, passes: Sequence[Pass]) -> _Trial:
        self.run(module, passes)
        with module.editing():
            graphs = [Graph(function) for function in module.entries()]
            return _Trial(module, {device: Demand(graphs, module.weights, device) for device in self.budgets})


class _Tables:
    """Chooses the GPUs whose embedding tables stay on the host, for a module that is placed."""

    def __init__(self, search: Search, module: Module) -> None:
        self._search, self._budgets, self._module = search, search.budgets, module
        self._trials: dict[tuple[Device, ...], _Trial] = {}
        with module.editing():
            nodes = [(graph, node) for graph in map(Graph, module.entries()) for node in graph.nodes()]
            self._have_tables = {node.type.device for graph, node in nodes if table_of(graph, node)}
            self._weights = {(node.op.key, node.type) for _, node in nodes if isinstance(node.op, Weight)}

    def best(self) -> _Trial:
        """A GPU that cannot hold everything leaves its tables on the host, unless that takes more memory."""
        full = [device for device in self._budgets if device in self._have_tables and self._overflows(device)]
        return self._trial(device for device in full if self._gains(device, self._trial(full)))

    def _overflows(self, device: Device) -> bool:
        budget = self._budgets[device]
        held = sizes.example(sizes.total(each.nbytes for _, each in self._weights if each.device == device))
        return held > budget or self._trial(()).demands[device].whole > budget

    def _gains(self, device: Device, trial: _Trial) -> bool:
        least = trial.demands[device].least
        return least <= self._budgets[device] or least <= self._trial(()).demands[device].least

    def _trial(self, devices: Iterable[Device]) -> _Trial:
        """With the tables of these GPUs on the host."""
        key = tuple(devices)
        if key not in self._trials:
            first = [GatherOnHost(key), ElideDeviceCopies()] if key else []
            fused = self._module.clone()
            self._search.run(fused, [*first, *pipeline.fusing()])
            self._trials[key] = self._search.generated(fused)
        return self._trials[key]


def _as_option(amounts: Mapping[Device, int]) -> dict[str, str]:
    return {str(device): str(nbytes) for device, nbytes in amounts.items()}
