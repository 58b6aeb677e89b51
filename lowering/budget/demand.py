"""What a host function needs of one GPU, at the largest sizes that it accepts."""

from __future__ import annotations

import functools
import math
from collections import defaultdict

from devir.dialect.constants import Data, from_attribute
from devir.dialect.diagnostics import CompileError, Invalid
from devir.dialect.function.state import states_of
from devir.dialect.graph import Graph
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.ops.creation import Weight
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.dialect.types import from_mlir
from devir.lowering.budget import staging
from devir.lowering.budget.gemm_split import Lines, lines_of
from devir.lowering.budget.staging import Held
from devir.lowering.host.effects import effects_of, host_operations, is_read_only, place_of
from devir.runtime.device import Device
from devir.runtime.execute.weights import padded

# The least with which cuBLAS's manual promises that no product fails.
LEAST_WORKSPACE = 16 << 10


class Demand:
    """`fixed` is the bytes of all but the weights, and `uses` has the weights that each op reads."""

    def __init__(self, graph: Graph, module: Module, device: Device) -> None:
        self._graph, self.device = graph, device
        operations = host_operations(graph.function)
        self.data: dict[str, Data] = {}
        self.keys: dict[ir.Value, str] = {}
        readers: dict[ir.Operation, list[ir.Value]] = {}
        layouts: dict[str, set[Lines | None]] = defaultdict(set)
        names = set()
        for operation in operations:
            if (effects := effects_of(operation)) is None:
                continue
            if effects.stream.device == device:
                names.add(operation.name)
            weights = [each for each in effects.reads if is_read_only(each) and place_of(each) == device]
            for buffer in weights:
                key = self._key(buffer, module)
                layout = lines_of(graph, operation, buffer, self.data[key]) if len(weights) == 1 else None
                layouts[key].add(layout)
                readers[operation] = weights
        self.lines = {
            key: only for key, found in layouts.items() if len(found) == 1 and (only := found.pop())
        }
        held = {
            key: Held(key, data.nbytes, self.lines[key].count if key in self.lines else 1)
            for key, data in self.data.items()
        }
        self.uses = {
            op: list(dict.fromkeys(held[self.keys[b]] for b in each)) for op, each in readers.items()
        }

        needs = [
            graph.size_of(op.operands[0])
            for op in operations
            if op.name in ("devir_host.arena", "devir_host.alloc") and place_of(op.result) == device
        ]
        states = states_of(graph.function)
        for position, tensor in enumerate(graph.signature.types):
            if tensor.device == device:  # An argument that is not dense is copied.
                needs += [tensor.nbytes] * (1 if position in states else 2)
        if "devir_host.gpu_launch" in names:
            launches = (op for op in operations if op.name == "devir_host.gpu_launch")
            needs.append(8 * (1 + sum(bool(op.attributes.get("faults")) for op in launches)))
        if "devir_host.gemm" in names:
            needs.append(LEAST_WORKSPACE)
        self.fixed = sum(padded(max(self._largest(nbytes), 1)) for nbytes in needs)
        self.whole = self.fixed + staging.whole_bytes(list(self.uses.values()))

    @functools.cached_property
    def least(self) -> int:
        """The smallest budget that works."""
        return min(self.whole, self.fixed + staging.tightest(list(self.uses.values())).nbytes())

    def _key(self, buffer: ir.Value, module: Module) -> str:
        if buffer not in self.keys:
            attributes = buffer.owner.attributes
            try:
                if buffer.owner.name == "devir_host.constant":
                    key, data = f"#constant{len(self.keys)}", from_attribute(attributes["value"])
                else:
                    key, stated = attributes["key"].value, from_mlir(attributes["type"].value)
                    data = Weight(key, stated.shape, stated.dtype).reference(stated, module.weights)
            except Invalid as error:
                raise CompileError.at(buffer.location, f"'{buffer.owner.name}' op {error}") from None
            self.keys[buffer], self.data[key] = key, data
        return self.keys[buffer]

    def _largest(self, nbytes: Size) -> int:
        if (most := sizes.interval(nbytes)[1]) < math.inf:
            return int(most)
        signature = self._graph.signature
        named = [
            f"size {symbol} (dimension {dim} of {signature.names[position]!r})"
            for symbol, (position, dim) in signature.origins().items()
            if symbol in sizes.leaves(nbytes) and symbol.high == math.inf
        ]
        cause = " and ".join(named) or "a scalar argument"
        raise CompileError.at(
            self._graph.function.location,
            f"memory_budget for {self.device} cannot be kept, since {cause} may be of any size; "
            "give each size a maximum, as with torch.export.Dim('n', max=512), "
            "Builder.size('n', max=512) or `max` in devir.symbols",
        )
