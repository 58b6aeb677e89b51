"""What `memory_budget=` asks for, and the attribute in which a function keeps it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from devir.dialect.definition.codec import integer_attribute
from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import func, ir
from devir.lowering.placement.request import device_option
from devir.runtime.device import Device
from devir.runtime.errors import ArgumentError
from devir.runtime.plan import Budget
from devir.runtime.units import parse_bytes

_BUDGETS = "devir.budgets"


def parse_budgets(given: Any) -> dict[Device, int]:
    if not isinstance(given, Mapping | None):
        raise ArgumentError(
            f"memory_budget={given!r} is not valid; give a dict from GPUs to amounts, as {{'cuda:0': '2GiB'}}"
        )
    budgets: dict[Device, int] = {}
    for key, amount in (given or {}).items():
        device = device_option(key, "memory_budget").resolved()
        if device.is_cpu:
            raise ArgumentError(
                "memory_budget is for GPUs, and the host holds what they cannot; remove 'cpu'"
            )
        if device in budgets:
            raise ArgumentError(f"memory_budget names {device} twice; keep one entry")
        try:
            budgets[device] = min(parse_bytes(amount), 2**63 - 1)
        except ArgumentError as error:
            raise ArgumentError(f"memory_budget[{key!r}]: {error}") from None
    return dict(sorted(budgets.items(), key=lambda item: item[0].index or 0))


def write_budgets(function: func.FuncOp, budgets: Mapping[Device, Budget]) -> None:
    entries = {
        str(device): ir.ArrayAttr.get([integer_attribute(each.nbytes), integer_attribute(each.workspace)])
        for device, each in (read_budgets(function) | dict(budgets)).items()
    }
    if entries:
        function.attributes[_BUDGETS] = ir.DictAttr.get(entries)


def read_budgets(function: func.FuncOp) -> dict[Device, Budget]:
    try:
        return {
            Device.of(entry.name): Budget(*(parse_bytes(number.value) for number in entry.attr))
            for entry in function.attributes.get(_BUDGETS) or ()
        }
    except (ArgumentError, AttributeError, TypeError):
        message = f"{_BUDGETS} must give each GPU its budget and cuBLAS's share of that, in bytes"
        raise CompileError.at(function.location, message) from None
