"""The attribute in which a function keeps its `memory_budget`."""

from __future__ import annotations

from collections.abc import Mapping

from devir.dialect.definition.codec import integer_attribute
from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import func, ir
from devir.runtime.device import Device
from devir.runtime.errors import ArgumentError
from devir.runtime.plan import Budget
from devir.runtime.units import parse_bytes

_BUDGETS = "devir.budgets"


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
