"""Merges equal constants, device by device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

from devir.dialect.constants import Data, Weights, digest, fits, from_attribute
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.traversal import nested_operations
from devir.dialect.types import from_mlir
from devir.lowering.framework.passes import Pass
from devir.lowering.framework.rewrite import drop_unused_weights

_SAMPLE = 64


class DedupConstants(Pass, name="dedup-constants"):
    """Merges each `devir.constant` and `devir.weight` with the first equal one, and drops unused weights.

    Two constants are equal only if device, then dtype, then shape, then bytes agree. Values on different
    devices are never compared. So 0.0 differs from -0.0, 2 from 2.0, and equal NaNs merge. Equal weights in
    different functions come to share one key. Without its data, a weight equals only those of its key.

    ```mlir
    %a = "devir.constant"() {value = dense<1.0> : tensor<4xf32>} : () -> !gpu
    %b = "devir.constant"() {value = dense<1.0> : tensor<4xf32>} : () -> !gpu   // replaced by %a
    %c = "devir.constant"() {value = dense<1.0> : tensor<4xf32>} : () -> !host  // stays
    ```
    """

    stable = True

    def run(self, module: Module) -> None:
        constants: dict[tuple[ir.Type, ir.Attribute], _Constant] = {}
        for position, operation in enumerate(nested_operations(module.mlir.operation)):
            if operation.name in ("devir.constant", "devir.weight"):
                source = operation.attributes["key" if operation.name == "devir.weight" else "value"]
                key = (operation.result.type, source)
                constants.setdefault(key, _Constant(*key, module.weights, {})).uses[position] = operation

        # The type holds the device, dtype and shape. Data is read only where that leaves a doubt.
        groups = [list(constants.values())]
        for feature in (lambda constant: constant.type, _Constant.sample, _Constant.fingerprint):
            groups = [part for group in groups for part in _split(group, feature)]
        for group in groups:
            uses = {position: op for constant in group for position, op in constant.uses.items()}
            _merge([uses[position] for position in sorted(uses)])

        drop_unused_weights(module)


@dataclass
class _Constant:
    """The ops that have one type and one value or key, by their position in the module."""

    type: ir.Type
    source: ir.Attribute
    weights: Weights
    uses: dict[int, ir.Operation]

    @cached_property
    def bits(self) -> Data | None:
        if isinstance(self.source, ir.StringAttr):
            data = self.weights.get(key := self.source.value_bytes.decode(errors="replace"))
            if data is None or not fits(key, data, from_mlir(self.type)):
                return None
        else:
            data = from_attribute(self.source)
        return data.view(f"u{data.itemsize}")

    def sample(self) -> Hashable:
        """The first few elements, which tell most weights apart."""
        return id(self) if self.bits is None else self.bits.flat[:_SAMPLE].tobytes()

    def fingerprint(self) -> Hashable:
        assert self.bits is not None
        # A splat may stand for more bytes than there is memory.
        uniform = not any(self.bits.strides) or (self.bits == self.bits.flat[:1]).all()
        return None if uniform else digest(self.bits)


def _split(group: list[_Constant], feature: Callable[[_Constant], Hashable]) -> Iterable[list[_Constant]]:
    if len(group) == 1:
        return [group]
    parts: dict[Hashable, list[_Constant]] = {}
    for constant in group:
        parts.setdefault(feature(constant), []).append(constant)
    return parts.values()


def _merge(equal: list[ir.Operation]) -> None:
    """Keep the first in each block, which dominates the others there."""
    keys = [operation.attributes["key"] for operation in equal if operation.name == "devir.weight"]
    kept: dict[ir.Block, ir.Operation] = {}
    for operation in equal:
        first = kept.setdefault(operation.block, operation)
        if first is not operation:
            operation.result.replace_all_uses_with(first.result)
            operation.erase()
        elif operation.name == "devir.weight":
            operation.attributes["key"] = keys[0]
