from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from devir.dialect.constants import weight_origin
from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Graph
from devir.dialect.host import ops
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.types import TensorType
from devir.lowering.budget import gemm_split, staging
from devir.lowering.budget.demand import LEAST_WORKSPACE, WORKSPACE_SHARE, Demand
from devir.lowering.budget.request import write_budgets
from devir.lowering.budget.staging import Held, Piece, Staging
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import drop_unused_weights
from devir.lowering.host.builder import HostBuilder
from devir.lowering.host.effects import SCHEDULED, host_operations, host_ops
from devir.lowering.host.provenance import describe_view
from devir.lowering.placement.copies.attributes import REASON
from devir.lowering.placement.request import parse_budgets
from devir.runtime.device import CPU, Device
from devir.runtime.dtypes import DType
from devir.runtime.plan import ALIGNMENT, Budget
from devir.runtime.units import format_bytes


class StreamWeights(Pass, name="stream-weights"):
    """Keeps each GPU within its budget, by leaving in host memory the weights that do not fit.

    Each entry of `budgets` is `device=amount`. It runs after `--plan-memory`. A weight that is left out is
    uploaded into a slot of a second arena as soon as the slot's last reader has started. A product with a
    large weight is cut into several, each of which computes some of its columns.
    """

    budgets: Mapping[str, str] = field(default_factory=dict)

    def run(self, module: Module) -> None:
        hosts = [HostBuilder(Graph(function), module) for function in module.entries()]
        functions, budgets = [host.graph.function for host in hosts], parse_budgets(self.budgets)
        demands = {
            device: Demand([host.graph for host in hosts], module.weights, device) for device in budgets
        }
        is_scheduled = any(SCHEDULED in function.attributes for function in functions)
        least = {device: each.whole if is_scheduled else each.least for device, each in demands.items()}
        if short := [device for device in budgets if budgets[device] < least[device]]:
            message = "\n".join(_refusal(demands[device], budgets[device], least[device]) for device in short)
            if is_scheduled:
                message += "; to stream weights, start from IR before --schedule-streams"
            raise CompileError.at(functions[0].location, message)
        kept = {}
        for device, demand in demands.items():
            budget = budgets[device]
            spare = budget - demand.whole
            if spare < 0:
                spare = (budget - demand.least) // WORKSPACE_SHARE
                chosen = staging.choose(demand.all_uses, budget - demand.fixed - spare)
                for host, uses in zip(hosts, demand.uses, strict=True):
                    if uses:
                        _Uploader(host, demand, chosen).rewrite(uses)
                for buffer in demand.keys:
                    if next(iter(buffer.uses), None) is None:
                        buffer.owner.erase()
            spare //= max(demand.libraries, 1)
            kept[device] = Budget(budget, LEAST_WORKSPACE + spare // ALIGNMENT * ALIGNMENT)
        for host in hosts:
            write_budgets(host.graph.function, kept)
            host.finish()
        drop_unused_weights(module)


def _refusal(demand: Demand, budget: int, least: int) -> str:
    return (
        f"memory_budget for {demand.device} is too small: the smallest that works is {least} bytes "
        f"({format_bytes(least)}), and it is {format_bytes(budget)}; {format_bytes(demand.fixed)} of that is "
        "not for weights, and shrinks with the largest sizes that the program accepts"
    )


@dataclass
class _Slot:
    offset: int
    free_from: ir.Operation  # the op before which it may be filled
    piece: Piece | None = None
    view: ir.Value | None = None


class _Uploader:
    """Gives one function the uploads of the weights that do not stay."""

    def __init__(self, host: HostBuilder, demand: Demand, chosen: Staging) -> None:
        self._host, self._demand, self._staging, self._device = host, demand, chosen, demand.device
        self._top = host_ops(host.graph.function)[0][0]
        host.position, host.location = self._top, host.graph.function.location
        self._buffers: dict[tuple[Piece, Device], ir.Value] = {}

    def rewrite(self, uses: Mapping[ir.Operation, list[Held]]) -> None:
        host, steps = self._host, self._cut_gemms(uses)
        operations = host_operations(host.graph.function)
        following = dict(itertools.pairwise(operations))
        # The first uploads queue behind those of the inputs, which are needed sooner.
        first = next(iter(steps))
        ranks, end = [], 0
        for nbytes in self._staging.slots():
            offsets = range(end, end + self._staging.depth * nbytes, nbytes)
            ranks.append(collections.deque(_Slot(offset, first) for offset in offsets))
            end = offsets.stop
        arena = host.buffer(ops.Arena(host.index(end)), self._device) if end else None
        for operation, pieces in steps.items():
            # An op's hash follows its operands, so it is looked up before they change.
            host.location, after = operation.location, following[operation]
            streamed = staging.ranked(piece for piece in pieces if piece not in self._staging.resident)
            for piece, slots in zip(streamed, ranks, strict=False):
                slot = next((slot for slot in slots if slot.piece == piece), slots[0])
                if slot.piece != piece:
                    slot.piece, slot.view = piece, self._upload(piece, arena, slot)
                slot.free_from = after
                slots.remove(slot)
                slots.append(slot)
                self._redirect(operation, piece, slot.view)
            for piece in pieces:
                if piece not in streamed and piece.channels < piece.weight.channels:
                    self._redirect(operation, piece, self._buffer(piece, self._device))

    def _cut_gemms(self, uses: Mapping[ir.Operation, list[Held]]) -> dict[ir.Operation, list[Piece]]:
        """What each op reads afterwards, leaving out weights that stay whole and where they are."""
        steps = {}
        for operation, weights in uses.items():
            pieces = [piece for weight in weights for piece in staging.cut(weight, self._staging.limit)]
            if len(pieces) == len(weights):
                steps[operation] = pieces
            elif self._staging.resident.issuperset(pieces):
                steps[operation] = []
            else:
                buffer = next(value for value in operation.operands if value in self._demand.keys)
                for piece in pieces:
                    part = operation.clone(ir.InsertionPoint(operation)).operation
                    gemm_split.narrow(
                        self._host, part, buffer, self._demand.channels[piece.weight.key], piece
                    )
                    steps[part] = [piece]
                operation.erase()
        return steps

    def _redirect(self, operation: ir.Operation, piece: Piece, buffer: ir.Value) -> None:
        for position, value in enumerate(list(operation.operands)):
            if self._demand.keys.get(value) == piece.weight.key:
                operation.operands[position] = buffer

    def _buffer(self, piece: Piece, device: Device) -> ir.Value:
        if (piece, device) not in self._buffers:
            host, key = self._host, piece.weight.key
            data = self._demand.data[key]
            if piece.channels < piece.weight.channels:
                key, data = f"{key}#{piece.start}", self._demand.channels[key].take(data, piece)
            host.position, stated = self._top, TensorType(data.shape, DType.of(data.dtype), device)
            self._buffers[piece, device] = host.buffer(
                ops.Weight(host.weights.add(key, data), stated), device
            )
        return self._buffers[piece, device]

    def _upload(self, piece: Piece, arena: ir.Value, slot: _Slot) -> ir.Value:
        host, source = self._host, self._buffer(piece, CPU)
        host.position = slot.free_from
        view = host.buffer(ops.View(arena, host.index(slot.offset)), self._device)
        describe_view(view, piece.nbytes)
        name = weight_origin(piece.weight.key)
        what = f"the weight {name}" if name else "a constant"
        if piece.channels < piece.weight.channels:
            what = f"part {piece.start}:{piece.start + piece.channels} of {what}"
        reason = f"memory_budget leaves no room on {self._device} for {what}"
        host.copy(source, view, piece.nbytes).attributes[REASON] = ir.StringAttr.get(reason)
        return view
