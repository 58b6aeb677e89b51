"""The pattern that moves a copy, past views and casts, to where its data is smallest."""

from __future__ import annotations

import math
from fractions import Fraction

from devir.dialect.definition.op import OPS
from devir.dialect.mlir import ir
from devir.dialect.ops.pointwise.conversions import Cast
from devir.dialect.ops.views import Broadcast, Slice, View
from devir.dialect.symbolic.sizes import DEFAULT_EXAMPLE
from devir.dialect.types import DYNAMIC, from_mlir
from devir.lowering.placement import flow
from devir.lowering.placement.copies.attributes import make_copy, reason_of
from devir.lowering.placement.copies.pattern import CopyPattern, remake
from devir.runtime.device import Device

# How many ops a copy looks past at once. The bound keeps a sweep linear.
_REACH = 8


class Narrowing(CopyPattern):
    def __init__(self) -> None:
        super().__init__()
        # Uses change under a rewrite, so a copy next to one waits for the next sweep.
        self._touched: set[ir.Value] = set()

    def rewrite(self, copy: ir.Operation) -> None:
        source, target = flow.device_in(copy.operands[0].type), flow.device_in(copy.result.type)
        if source is None or target is None or copy.operands[0].type.shape != copy.result.type.shape:
            return
        if self._touched.isdisjoint((copy.operands[0], copy.result)):
            _ = self._copy_later(copy, source, target) or self._copy_earlier(copy, source, target)

    def _copy_later(self, copy: ir.Operation, source: Device, target: Device) -> bool:
        """If every user cuts the data down, do that first."""
        chains = [_shrinking_chain(use.owner.operation, target) for use in copy.result.uses]
        if not chains or sum(share for share, _ in chains) >= 1 or not all(chain for _, chain in chains):
            return False
        for _, chain in chains:
            value, last = copy.operands[0], chain[-1]
            for operation in chain:
                value = remake(operation, source, last, value)
            moved = make_copy(value, target, reason_of(copy), last)
            moved.owner.location = copy.location
            self._touched |= {moved, *(operation.result for operation in chain)}
            self.replace(last.result, moved)
        return True

    def _copy_earlier(self, copy: ir.Operation, source: Device, target: Device) -> bool:
        """If the data was blown up on its way here, do that afterwards."""
        chain: list[ir.Operation] = []
        value, share, least, length = copy.operands[0], Fraction(1), Fraction(1), 0
        while len(chain) < _REACH and (maker := flow.producer(value)) and _is_movable(maker, source):
            if not (growth := _growth(maker)):
                break
            chain.append(maker)
            value, share = maker.operands[0], share / growth
            if share < least:
                least, length = share, len(chain)
        if not length:
            return False
        value = make_copy(chain[length - 1].operands[0], target, reason_of(copy), copy)
        for operation in reversed(chain[:length]):
            value = remake(operation, target, copy, value)
        self._touched.add(value)
        self.replace(copy.result, value)
        return True


def _shrinking_chain(first: ir.Operation, device: Device) -> tuple[Fraction, list[ir.Operation]]:
    """The run of ops from `first` on that leaves the smallest share of the bytes, and that share."""
    chain: list[ir.Operation] = []
    operation, share, least, length = first, Fraction(1), Fraction(1), 0
    while len(chain) < _REACH and _is_movable(operation, device):
        chain.append(operation)
        share *= _growth(operation)
        if share < least:
            least, length = share, len(chain)
        uses = iter(operation.result.uses)
        use = next(uses, None)
        if use is None or next(uses, None) is not None:
            break
        operation = use.owner.operation
    return least, chain[:length]


def _is_movable(operation: ir.Operation, device: Device) -> bool:
    declaration = OPS.get(operation.name)
    if declaration is None or not issubclass(declaration, View | Cast):
        return False
    return flow.device_in(operation.operands[0].type) == device == flow.device_in(operation.result.type)


def _growth(operation: ir.Operation) -> Fraction:
    """The bytes of the result over those of the input. Where a size is `?`, it is a guess."""
    declaration, before, after = OPS[operation.name], operation.operands[0].type, operation.result.type
    if declaration is Cast:
        return Fraction(from_mlir(after).dtype.itemsize, from_mlir(before).dtype.itemsize)
    if declaration is Slice:
        dim = operation.attributes["dim"].value
        whole, part = before.shape[dim], after.shape[dim]
        if part == DYNAMIC:
            return Fraction(3, 4)  # so one such slice goes first, but several do not
        return Fraction(part, max(DEFAULT_EXAMPLE, 2 * part) if whole == DYNAMIC else whole or 1)
    if declaration is Broadcast:
        padded = [1] * (after.rank - before.rank) + before.shape
        stretched = (new for old, new in zip(padded, after.shape, strict=True) if old == 1)
        return Fraction(math.prod(DEFAULT_EXAMPLE if size == DYNAMIC else size for size in stretched))
    return Fraction(1)
