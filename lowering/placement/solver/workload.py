"""How much data and arithmetic each op has, with symbolic sizes at their example values."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from devir.dialect.definition.op import OPS
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph
from devir.dialect.mlir import func, ir
from devir.dialect.ops.convolution import Convolution
from devir.dialect.ops.indexing import Gather, Scatter
from devir.dialect.ops.internal import PackedMatmul
from devir.dialect.ops.linear import Attention, Matmul
from devir.dialect.ops.ordering import Argsort, Scan
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.ops.views import View
from devir.dialect.symbolic import sizes
from devir.dialect.types import DYNAMIC
from devir.lowering.placement.flow import COPY, CREATIONS, Site

# What a step costs that cannot share a vector with the next, in operations.
_SERIAL_COST = 16


@dataclass(frozen=True)
class Work:
    operations: int
    # Bytes read and written.
    traffic: int


class Workload:
    def __init__(self, function: func.FuncOp, sites: Sequence[Site]) -> None:
        self._function = function
        self._example = functools.cache(lambda size: max(sizes.example(size), 0))
        self._shapes: dict[Site, list[int]] = {}
        self.nbytes: dict[Site, int] = {}
        for site in sites:
            mlir_type = site.value.type
            shape = mlir_type.shape
            self._shapes[site] = shape = self._example_shape(site.value) if DYNAMIC in shape else shape
            self.nbytes[site] = math.prod(shape) * math.ceil(mlir_type.element_type.width / 8)

    def work(self, site: Site) -> Work | None:
        """None if the op launches no kernel of its own."""
        declaration = OPS.get(site.name)
        if (
            declaration is None
            or site.name == COPY
            or site.name in CREATIONS
            or issubclass(declaration, View)
        ):
            return None
        inputs = [self._shapes[source] for source in site.inputs]
        elements = math.prod(self._shapes[site])
        traffic = self.nbytes[site] + sum(self.nbytes[source] for source in site.inputs)
        if issubclass(declaration, Pointwise):
            return Work(elements * declaration.cost, traffic)
        if issubclass(declaration, Matmul | PackedMatmul):
            return Work(2 * elements * inputs[0][-1], traffic)
        if issubclass(declaration, Attention):
            queries, (keys, depth) = math.prod(self._shapes[site][:-1]), inputs[1][-2:]
            return Work(2 * keys * (queries * depth + elements), traffic)
        if issubclass(declaration, Gather):  # it reads only the rows that it takes
            return Work(elements, traffic - self.nbytes[site.inputs[0]] + self.nbytes[site])
        if issubclass(declaration, Convolution):
            return Work(2 * elements * math.prod(inputs[1][1:]), traffic)
        if issubclass(declaration, Scatter):  # it copies the tensor, and then visits each update
            dim = site.value.owner.attributes["dim"].value if "dim" in site.value.owner.attributes else 0
            return Work(elements + math.prod([*inputs[0][:dim], *inputs[1], *inputs[0][dim + 1 :]]), traffic)
        if issubclass(declaration, Scan):  # each step waits for the one before
            return Work(elements * _SERIAL_COST, traffic)
        if issubclass(declaration, Argsort):
            rounds = max(inputs[0][site.value.owner.attributes["dim"].value] - 1, 1).bit_length()
            return Work(elements * rounds * _SERIAL_COST, traffic * rounds)
        return Work(max([elements, *map(math.prod, inputs)]), traffic)

    @functools.cached_property
    def _graph(self) -> Graph | None:
        try:
            return Graph(self._function)
        except CompileError:  # it has types that only other dialects know
            return None

    def _example_shape(self, value: ir.Value) -> list[int]:
        if self._graph is not None:
            with contextlib.suppress(KeyError):  # a value in another dialect's region
                return [self._example(size) for size in self._graph.type_of(value).shape]
        return [sizes.DEFAULT_EXAMPLE if size == DYNAMIC else size for size in value.type.shape]
