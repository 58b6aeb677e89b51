"""What a program's host functions need of one GPU, at the largest sizes that they accept."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from devir.dialect.constants import Data, Weights, weight_origin
from devir.dialect.diagnostics import CompileError, Invalid
from devir.dialect.function.state import state_names
from devir.dialect.graph import Graph
from devir.dialect.host import ops
from devir.dialect.host.ops import device_holding, maker_of
from devir.dialect.mlir import ir
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Size
from devir.lowering.budget import staging
from devir.lowering.budget.gemm_split import Channels, channels_of
from devir.lowering.budget.staging import Held
from devir.lowering.host.effects import host_ops, is_read_only, ops_of
from devir.runtime.device import Device
from devir.runtime.execute.weights import padded

# The least with which cuBLAS's manual promises that no product fails.
LEAST_WORKSPACE = 16 << 10
# Of the memory that a budget leaves a choice about, cuBLAS gets one part in so many.
WORKSPACE_SHARE = 64


class Demand:
    """`fixed` is the bytes of all but the weights. `uses` has, for each function, the weights of each op.

    The functions take turns, so they share one arena. With `at_examples`, sizes count at their examples.
    """

    def __init__(
        self, graphs: Sequence[Graph], weights: Weights, device: Device, at_examples: bool = False
    ) -> None:
        self.device, self._at_examples = device, at_examples
        self.data: dict[str, Data] = {}
        self.keys: dict[ir.Value, str] = {}
        layouts: dict[str, set[Channels | None]] = defaultdict(set)
        readers = [self._readers(graph, weights, layouts) for graph in graphs]
        self.channels = {
            key: only for key, found in layouts.items() if len(found) == 1 and (only := found.pop())
        }
        held = {
            key: Held(key, data.nbytes, self.channels[key].count if key in self.channels else 1)
            for key, data in self.data.items()
        }
        self.uses = [
            {operation: list(dict.fromkeys(held[key] for key in keys)) for operation, keys in each.items()}
            for each in readers
        ]
        self.all_uses = [use for each in self.uses for use in each.values()]
        calls = (op for graph in graphs for _, op in ops_of(graph.function, ops.LibraryCall))
        # Each has a workspace of its own.
        self.libraries = len({op.bound().library for op in calls if op.device == device})
        self.fixed = self._lasting_bytes(graphs)
        for needs in (self._arenas, self._tensors_of_a_call):
            self.fixed += max(sum(self._room(graph, nbytes) for nbytes in needs(graph)) for graph in graphs)
        self.whole = self.fixed + staging.whole_bytes(self.all_uses)

    @functools.cached_property
    def least(self) -> int:
        """The smallest budget that works."""
        return min(self.whole, self.fixed + staging.tightest(self.all_uses).nbytes())

    def streaming_overhead(self, budget: int, streamed: Collection[str]) -> int:
        """About how much of `budget` is not left for resident matrices, if these weights are streamed."""
        vectors = sum(padded(data.nbytes) for data in self.data.values() if data.size in (1, *data.shape))
        room = max(budget - self.fixed, 0)
        uncut = (key for key in self.data if key not in self.channels and weight_origin(key) in streamed)
        slot = max([staging.usual_piece(room), *(self.data[key].nbytes for key in uncut)])
        return self.fixed + vectors + 2 * slot + room // WORKSPACE_SHARE

    def _readers(
        self, graph: Graph, weights: Weights, layouts: dict[str, set[Channels | None]]
    ) -> dict[ir.Operation, list[str]]:
        """The keys that each op reads. How it reads them is added to `layouts`."""
        readers: dict[ir.Operation, list[str]] = {}
        for operation, op in host_ops(graph.function):
            buffers = [
                each
                for each in op.read_buffers()
                if is_read_only(each) and device_holding(each) == self.device
            ]
            for buffer in buffers:
                key = self._key(buffer, weights)
                layouts[key].add(
                    channels_of(graph, op, buffer, self.data[key]) if len(buffers) == 1 else None
                )
                readers.setdefault(operation, []).append(key)
        return readers

    def _key(self, buffer: ir.Value, weights: Weights) -> str:
        if buffer not in self.keys:
            maker = maker_of(buffer)
            assert isinstance(maker, ops.ReadOnly)
            key = self.keys[buffer] = (
                maker.key if isinstance(maker, ops.Weight) else f"#constant{len(self.keys)}"
            )
            try:
                self.data[key] = maker.data(weights)
            except Invalid as error:
                raise CompileError.at(buffer.location, f"'{maker.name}' op {error}") from None
        return self.keys[buffer]

    def _lasting_bytes(self, graphs: Sequence[Graph]) -> int:
        """The state, the words in which kernels report faults, and the libraries' workspace."""
        states = {
            name: self._room(graph, graph.signature.types[position].nbytes)
            for graph in graphs
            for position, name in state_names(graph.function).items()
            if graph.signature.types[position].device == self.device
        }
        work = [op for graph in graphs for _, op in ops_of(graph.function, ops.Compute)]
        kinds = {type(op) for op in work if op.device == self.device}
        failing = sum(bool(op.faults) for op in work if isinstance(op, ops.Launch) and not op.device.is_cpu)
        fault_words = padded(8 * (1 + failing)) if ops.Launch in kinds else 0
        return sum(states.values()) + fault_words + LEAST_WORKSPACE * self.libraries

    def _allocated(self, graph: Graph, kind: type[ops.Alloc | ops.Arena]) -> list[Size]:
        found = ops_of(graph.function, kind)
        return [
            graph.size_of(op.operands()[0])
            for made, op in found
            if device_holding(made.result) == self.device
        ]

    def _arenas(self, graph: Graph) -> list[Size]:
        return self._allocated(graph, ops.Arena)

    def _tensors_of_a_call(self, graph: Graph) -> list[Size]:
        """The results, and each argument twice, since one that is not dense is copied."""
        passed = graph.signature.types[: len(graph.signature.types) - len(state_names(graph.function))]
        return self._allocated(graph, ops.Alloc) + 2 * [
            each.nbytes for each in passed if each.device == self.device
        ]

    def _room(self, graph: Graph, nbytes: Size) -> int:
        most = sizes.example(nbytes) if self._at_examples else sizes.interval(nbytes)[1]
        if most < math.inf:
            return padded(max(int(most), 1))
        named = [
            f"size {symbol} (dimension {dim} of {graph.signature.names[position]!r})"
            for symbol, (position, dim) in graph.signature.origins().items()
            if symbol in sizes.leaves(nbytes) and symbol.high == math.inf
        ]
        cause = " and ".join(named) or "a scalar argument"
        raise CompileError.at(
            graph.function.location,
            f"memory_budget for {self.device} cannot be kept, since {cause} may be of any size; "
            "give each size a maximum, as with torch.export.Dim('n', max=512), "
            "Builder.size('n', max=512) or `max` in devir.symbols",
        )
