"""The device of each layer in each entry, and what it is expected to cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from devir.dialect.module import Module
from devir.lowering.placement.layers.attributes import write_forecast
from devir.lowering.placement.layers.survey import Survey
from devir.lowering.placement.solver.cost_model import CostModel
from devir.runtime.device import CPU, Device
from devir.runtime.plan.forecast import Forecast, LayerGroup


class Choice:
    def __init__(self, module: Module, rooms: Mapping[Device, int], model: CostModel) -> None:
        self._devices = [CPU, *rooms]
        self._survey = survey = Survey(module.entries())
        self._chain = chain = survey.chain(list(rooms), model)
        self._homes = chain.homes(list(rooms.values()))
        self._times, self._routes = chain.route(self._homes)
        self._is_used = np.isfinite(chain.entering[..., 0])  # by layer and entry

    def apply(self) -> None:
        """Places the state, and the ops that read layers. The solver is left to place the others."""
        for column, entry in enumerate(self._survey.entries):
            for site in (*entry.holders, *entry.readers):
                if (number := self._survey.number_of(entry, site)) is None:
                    continue
                home, device = self._devices[self._homes[number]], self._devices[self._routes[number, column]]
                if site in entry.readers:
                    site.place(CPU if device != home and entry.takes_rows(site) else device)
                elif entry.holders[site].is_state:
                    site.place(home)
        self._write_forecasts()

    def _write_forecasts(self) -> None:
        chain, homes = self._chain, self._homes
        is_cpu = np.arange(len(self._devices)) == 0
        is_movable = np.isfinite(chain.fetching).all(axis=2) & self._is_used & (homes == 0)[:, None]
        alternatives = [
            chain.route(homes, is_movable[..., None] & is_cpu)[0],
            chain.route(homes, is_movable[..., None] & ~is_cpu)[0],
            chain.route(np.zeros_like(homes), self._is_used[..., None] & ~is_cpu)[0],
        ]
        for column, entry in enumerate(self._survey.entries):
            if entry.readers:
                times = (int(each[column]) for each in (self._times, *alternatives))
                write_forecast(entry.function, Forecast(self._groups(column), *times))

    def _groups(self, column: int) -> tuple[LayerGroup, ...]:
        members: dict[tuple[int, bool, bool], list[int]] = defaultdict(list)
        for number in np.flatnonzero(self._is_used[:, column]).tolist():
            device = self._routes[number, column]
            is_streamed = device not in (0, self._homes[number])
            members[device, is_streamed, self._survey.layers[number].has_state].append(number)
        groups = []
        for (device, is_streamed, has_state), numbers in members.items():
            layers, gpu = [self._survey.layers[number] for number in numbers], device or 1
            running = self._chain.running[numbers, column].sum(axis=0)
            uploading = self._chain.fetching[numbers, column, gpu].sum()
            groups.append(
                LayerGroup(
                    self._devices[device],
                    is_streamed,
                    {layer.name: layer.nbytes for layer in layers},
                    resident_time=int(running[gpu]),
                    streamed_time=None if has_state else int(running[gpu] + uploading),
                    cpu_time=int(running[0]),
                )
            )
        return tuple(groups)
