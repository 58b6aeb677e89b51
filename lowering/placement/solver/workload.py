"""How much data and arithmetic each op has, with symbolic sizes at their example values."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from devir.dialect.definition import codec
from devir.dialect.definition.op import OPS, Role
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph
from devir.dialect.mlir import func, ir
from devir.dialect.ops.creation import Generated
from devir.dialect.ops.views import View
from devir.dialect.symbolic import sizes
from devir.dialect.types import DYNAMIC, from_mlir
from devir.lowering.placement.flow import COPY, Site


@dataclass(frozen=True)
class Work:
    operations: int
    # Bytes read and written.
    traffic: int
    launches: int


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
            or declaration.role is Role.BUFFER
            or issubclass(declaration, Generated | View)
        ):
            return None
        op, _ = codec.decode(site.value.owner.operation, lambda _: sizes.DEFAULT_EXAMPLE)
        types = [from_mlir(each.value.type).with_shape(self._shapes[each]) for each in (site, *site.inputs)]
        is_fused = declaration.role is Role.ELEMENTWISE and any(user.name != COPY for user in site.users)
        return Work(op.operations(*types), op.traffic(*types), launches=0 if is_fused else 1)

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
