"""Finds a module's layers from its data flow alone, and states their placement as a `Chain`."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from devir.dialect.constants import weight_origin
from devir.dialect.definition.op import OPS
from devir.dialect.function.state import state_names
from devir.dialect.mlir import func
from devir.dialect.ops.creation import Weight
from devir.dialect.ops.indexing import Gather, Scatter
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.views import View
from devir.lowering.placement.flow import CREATIONS, Site, sites_of
from devir.lowering.placement.layers.chain import Chain
from devir.lowering.placement.solver.cost_model import CostModel
from devir.lowering.placement.solver.workload import Workload
from devir.runtime.device import CPU, Device


@dataclass(frozen=True)
class Stored:
    """A weight or a piece of state, by the name under which all entries know it."""

    name: str
    is_state: bool


@dataclass(eq=False)
class Layer:
    """Weights and state that are read together, with the bytes of each."""

    stored: dict[Stored, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return next(iter(self.stored)).name

    @property
    def nbytes(self) -> int:
        return sum(self.stored.values())

    @property
    def has_state(self) -> bool:
        return any(each.is_state for each in self.stored)


class Entry:
    """One function. `holders` are its open weights and state, and the views of those.

    Vectors, such as biases, are left out: they are small, and go wherever their readers do.
    """

    def __init__(self, function: func.FuncOp) -> None:
        self.function, self.sites = function, sites_of(function)
        self.workload = Workload(function, self.sites)
        self.holders: dict[Site, Stored] = {}
        # The open ops that compute with them.
        self.readers: dict[Site, list[Site]] = {}
        states = {function.arguments[at]: name for at, name in state_names(function).items()}
        for site in self.sites:
            if site.device is not None:
                continue
            if read := [source for source in site.inputs if source in self.holders]:
                if read[0] is site.inputs[0] and _is_a(site, View, Cast, Scatter):
                    self.holders[site] = self.holders[read[0]]
                if not _is_a(site, View, Cast):
                    self.readers[site] = read
            elif sum(size > 1 for size in site.value.type.shape) > 1:
                if site.value in states:
                    self.holders[site] = Stored(states[site.value], True)
                elif _is_a(site, Weight):
                    key = site.value.owner.attributes["key"].value
                    self.holders[site] = Stored(weight_origin(key), False)

    def takes_rows(self, reader: Site) -> bool:
        """Whether it gathers less than the whole of a weight, which the host can do for a GPU."""
        table, nbytes = reader.inputs[0], self.workload.nbytes
        is_weight = table in self.holders and not self.holders[table].is_state
        return _is_a(reader, Gather) and is_weight and nbytes[reader] < nbytes[table]

    def in_flight(self) -> list[int]:
        """For each site, the bytes that are computed before it, and read by it or later."""
        positions = {site: position for position, site in enumerate(self.sites)}
        changes = [0] * (len(self.sites) + 1)
        for site in self.sites:
            if site.users and site.name not in CREATIONS and site not in self.holders:
                changes[positions[site] + 1] += self.workload.nbytes[site]
                changes[positions[site.users[-1]] + 1] -= self.workload.nbytes[site]
        return list(itertools.accumulate(changes[:-1]))


class Survey:
    """`layers` are in the order of their first use. An op counts towards the layer that was last read."""

    def __init__(self, functions: Sequence[func.FuncOp]) -> None:
        self.entries = [Entry(function) for function in functions]
        self._layers: dict[Stored, Layer] = {}
        self._nbytes = nbytes = defaultdict[Stored, int](int)
        for entry in self.entries:
            for site, stored in entry.holders.items():
                nbytes[stored] = max(nbytes[stored], 0 if site.inputs else entry.workload.nbytes[site])
        for entry in self.entries:
            for read in entry.readers.values():
                first, *others = (
                    self._layers.setdefault(stored, Layer({stored: nbytes[stored]}))
                    for stored in map(entry.holders.__getitem__, read)
                )
                for other in others:
                    first.stored |= other.stored
                self._layers |= dict.fromkeys(first.stored, first)
        self.layers = list(dict.fromkeys(self._layers.values()))
        self._numbers = {layer: number for number, layer in enumerate(self.layers)}

    def number_of(self, entry: Entry, site: Site) -> int | None:
        """The layer of a reader or a holder. A holder that nothing reads has none."""
        layer = self._layers.get(entry.holders[entry.readers.get(site, [site])[0]])
        return None if layer is None else self._numbers[layer]

    def chain(self, gpus: Sequence[Device], model: CostModel) -> Chain:
        devices = [CPU, *gpus]
        shape = (len(self.layers), len(self.entries), len(devices))
        running, fetching = np.zeros(shape), np.zeros(shape)
        entering = np.full(shape, np.inf)  # An entry passes the layers that it lacks where it is.
        start, finish = np.zeros(shape[1:]), np.zeros(shape[1:])

        def copying(nbytes: int, source: Device | None = None) -> list[int]:
            return [0 if device == source else model.copy_time(nbytes, device) for device in devices]

        for column, entry in enumerate(self.entries):
            nbytes, seen = entry.workload.nbytes, set()
            numbers = {reader: self.number_of(entry, reader) for reader in entry.readers}
            number = next(iter(numbers.values()), None)
            for site, in_flight in zip(entry.sites, entry.in_flight(), strict=True):
                if site.device and (not site.name or not site.users):
                    (finish if site.name else start)[column] += copying(nbytes[site], site.device)
                if site in numbers:
                    number = numbers[site]
                    if number not in seen:
                        entering[number, column] = copying(in_flight)
                        seen.add(number)
                    for source in entry.readers[site]:
                        stored = entry.holders[source]
                        read = min(nbytes[site if entry.takes_rows(site) else source], self._nbytes[stored])
                        # State has one place, while the host has every weight.
                        fetching[number, column] += np.inf if stored.is_state else copying(read, CPU)
                elif site.device or site in entry.holders:
                    continue
                if number is not None and (work := entry.workload.work(site)):
                    running[number, column] += [model.run_time(work, device) for device in devices]
        layer_bytes = np.array([layer.nbytes for layer in self.layers], np.int64)
        return Chain(layer_bytes, running, fetching, entering, start, finish)


def _is_a(site: Site, *kinds: type) -> bool:
    return site.name in OPS and issubclass(OPS[site.name], kinds)
