"""The device that each node of a graph has in eager PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from devir.frontend.device_rules import leading_device
from devir.frontend.origins import origin_of
from devir.frontend.torch_internals import OpOverload, schema_of
from devir.runtime.device import Device

aten = torch.ops.aten

# Their result is where their first operand is.
_LED_BY_FIRST = (aten.copy, aten.expand_as, aten.view_as, aten.reshape_as)
# Eager itself brings their other operands to that device.
_COPYING = (aten.copy, aten.index, aten.index_put)
_CONVERSIONS = (aten.to, aten._to_copy)


class Placement(NamedTuple):
    device: Device
    is_named: bool = False  # by the user
    is_move: bool = False


def placement_of(node: fx.Node, operands: Sequence[Device], has_origins: bool) -> Placement:
    """`operands` are the devices of its tensors. Without the tracer's origins, the examples say."""
    op, origin = node.target, origin_of(node)
    packet = getattr(op, "overloadpacket", None)
    takes_device = isinstance(op, OpOverload) and any(
        each.name == "device" for each in schema_of(op).arguments
    )
    if origin is not None:
        if origin.is_move and packet in (aten.alias, aten._to_copy):
            return Placement(origin.device, origin.is_named, is_move=True)
        if takes_device and packet not in _CONVERSIONS:
            return Placement(origin.device, origin.is_named)
    elif not has_origins and torch.is_tensor(example := node.meta.get("val")):
        device = Device.of(example.device)
        is_move = packet in (*_CONVERSIONS, aten.type_as) and device != operands[0]
        return Placement(device, is_move, is_move)
    return Placement(leading_device(operands[:1] if packet in _LED_BY_FIRST else operands))


def copies_operands(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _COPYING
