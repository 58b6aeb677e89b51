"""Lowers a module within budgets. Only lowering tells what a placement needs, so it tries them on copies."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from devir.dialect.constants import weight_origin
from devir.dialect.graph import Graph
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.symbolic import sizes
from devir.lowering import pipeline
from devir.lowering.budget.demand import Demand
from devir.lowering.framework.passes import Pass
from devir.lowering.passes.host.stream_weights import StreamWeights
from devir.lowering.passes.normalize.dedup_constants import DedupConstants
from devir.lowering.passes.place.elide_device_copies import ElideDeviceCopies
from devir.lowering.passes.place.gather_on_host import GatherOnHost, table_of
from devir.lowering.placement.layers.attributes import read_forecast
from devir.lowering.placement.request import as_option
from devir.runtime.device import CPU, Device


@dataclass(frozen=True)
class _Trial:
    module: Module
    demands: dict[Device, Demand]

    def layers(self, device: Device, is_streamed: bool = False, is_state: bool = False) -> dict[str, int]:
        """The bytes of each layer that `--place-layers` chose to run on `device` in this way."""
        return {
            name: nbytes
            for forecast in filter(None, map(read_forecast, self.module.entries()))
            for group in forecast.groups
            if (group.device, group.is_streamed, group.is_state) == (device, is_streamed, is_state)
            for name, nbytes in group.nbytes.items()
        }


@dataclass(frozen=True)
class Search:
    """`placement` is `placement_passes` with the user's arguments, which keywords override."""

    budgets: Mapping[Device, int]
    placement: Callable[..., list[Pass]]
    is_auto: bool
    run: Callable[[Module, Sequence[Pass]], None]
    at_examples: bool = False

    def lower_within_free_memory(self, module: Module) -> Module:
        """The budgets were not asked for, so they bind only a program that outgrows them at its examples."""
        if pipeline.has_host_functions(module):
            self.run(module, pipeline.pipeline(module, ()))
            return module
        self.run(module, pipeline.before_placement())
        trial = replace(self, at_examples=True)._with_rooms(module, self.budgets)
        if any(trial.demands[device].whole > budget for device, budget in self.budgets.items()):
            return self._finished(self._automatic(module))
        self.run(trial.module, pipeline.scheduling())
        return trial.module

    def lower(self, module: Module) -> Module:
        if pipeline.has_host_functions(module):
            trial = self.measured(module, pipeline.planning())
        else:
            self.run(module, pipeline.before_placement())
            trial = self._automatic(module) if self.is_auto else self._placed(module, self.placement())
        if not self.is_auto and not any(demand.whole for demand in trial.demands.values()):
            names = ", ".join(map(str, self.budgets))
            warnings.warn(f"memory_budget has no effect: nothing runs on {names}; add device=", stacklevel=3)
        return self._finished(trial)

    def _finished(self, trial: _Trial) -> Module:
        self.run(trial.module, [StreamWeights(as_option(self.budgets)), *pipeline.scheduling()])
        return trial.module

    def _automatic(self, module: Module) -> _Trial:
        """Each GPU's room for layers shrinks by what it then lacks. One that still lacks some is left out."""
        rooms = dict(self.budgets)
        while True:
            trial = self._with_rooms(module, rooms)
            remaining = {
                device: smaller
                for device, room in rooms.items()
                if (smaller := self._next_room(trial, device, room)) is not None
            }
            if remaining == rooms:
                return trial
            rooms = remaining

    def _next_room(self, trial: _Trial, device: Device, room: int) -> int | None:
        demand, budget = trial.demands[device], self.budgets[device]
        weights, state = sum(trial.layers(device).values()), sum(trial.layers(device, is_state=True).values())
        need, streamed = demand.whole, trial.layers(device, is_streamed=True)
        if need > budget and streamed:
            need = min(need, max(demand.streaming_overhead(budget, streamed) + weights, demand.least))
        if need <= budget:
            return room
        if weights + state:
            return max(weights + state - (need - budget), 0)
        return room if streamed and demand.least <= budget else None

    def _with_rooms(self, module: Module, rooms: Mapping[Device, int]) -> _Trial:
        return self._placed(module, self.placement(devices=[*rooms, CPU], rooms=rooms), settled=rooms)

    def _placed(self, module: Module, placement: Sequence[Pass], settled: Collection[Device] = ()) -> _Trial:
        """For the GPUs in `settled`, `placement` decides which tables stay on the host."""
        module = module.clone()
        self.run(module, placement)
        return _Tables(self, module).best([device for device in self.budgets if device not in settled])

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
            demands = {
                device: Demand(graphs, module.weights, device, self.at_examples) for device in self.budgets
            }
            return _Trial(module, demands)


class _Tables:
    """Chooses the GPUs whose embedding tables stay on the host, for a module that is placed."""

    def __init__(self, search: Search, module: Module) -> None:
        self._search, self._budgets, self._module = search, search.budgets, module
        self._trials: dict[tuple[Device, ...], _Trial] = {}
        with module.editing():
            nodes = [(graph, node) for graph in map(Graph, module.entries()) for node in graph.nodes()]
            self._have_tables = {node.type.device for graph, node in nodes if table_of(graph, node)}
            self._weights = {
                (weight_origin(node.op.key), node.type) for _, node in nodes if isinstance(node.op, Weight)
            }

    def best(self, devices: Sequence[Device]) -> _Trial:
        """A GPU that cannot hold everything leaves its tables on the host, unless that takes more memory."""
        full = [device for device in devices if device in self._have_tables and self._overflows(device)]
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
            # Each entry has folded its weights under keys of its own, which would count twice.
            self._search.run(fused, [*first, *pipeline.fusing(), DedupConstants()])
            self._trials[key] = self._search.generated(fused)
        return self._trials[key]
