"""The pattern that replaces a copy by a tensor that is, or can be made, on its destination."""

from __future__ import annotations

from devir.dialect.mlir import ir
from devir.lowering.placement import flow
from devir.lowering.placement.copies.pattern import CopyPattern, remake


class Forwarding(CopyPattern):
    def __init__(self) -> None:
        super().__init__()
        self._made: dict[tuple[ir.Value, ir.Type, ir.Block], ir.Value] = {}

    def rewrite(self, copy: ir.Operation) -> None:
        source, result = copy.operands[0], copy.result
        # Earlier copies are rewritten already, so one step back reaches the original.
        earlier = flow.producer(source)
        if earlier and earlier.name == flow.COPY and _same_shape(earlier.operands[0], source):
            source = copy.operands[0] = earlier.operands[0]
        if not _same_shape(source, result):
            return  # it also states a size, which its users may rely on
        for use in list(result.uses):
            if use.owner.name in flow.SIZE_QUERIES:
                use.owner.operands[0] = source

        key = (source, result.type, copy.block)
        maker, device = flow.producer(source), flow.device_in(result.type)
        if source.type == result.type:
            self.replace(result, source)
        elif key in self._made:
            self.replace(result, self._made[key])
        elif device and maker and maker.name in flow.CREATIONS:
            self._made[key] = remake(maker, device, copy)
            self.replace(result, self._made[key])
        else:
            self._made[key] = result


def _same_shape(a: ir.Value, b: ir.Value) -> bool:
    return a.type.shape == b.type.shape
