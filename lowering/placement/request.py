"""What `device=`, `device_map=` and `memory_budget=` ask for."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from devir.dialect.constants import weight_origin
from devir.dialect.diagnostics import module_path_of
from devir.dialect.mlir import func, ir
from devir.dialect.traversal import nested_operations
from devir.runtime.device import Device, DeviceType
from devir.runtime.errors import ArgumentError
from devir.runtime.units import parse_bytes

AUTO = "auto"


def device_option(spec: Any, what: str) -> Device:
    """A device as a user gives it. A number is a CUDA ordinal, as in PyTorch and Hugging Face."""
    try:
        if isinstance(spec, numbers.Integral) and not isinstance(spec, bool):
            return Device(DeviceType.CUDA, int(spec))
        return Device.of(spec)
    except ArgumentError as error:
        raise ArgumentError(f"{what}: {error}") from None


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
    return budgets


def as_option(amounts: Mapping[Device, int]) -> dict[str, str]:
    """Amounts of memory as a pass takes them."""
    return {str(device): str(nbytes) for device, nbytes in amounts.items()}


def prefixes(path: str) -> Iterator[str]:
    """`a.b`, then `a`, then the root, whose path is empty."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


@dataclass(frozen=True)
class Request:
    device: Device | None = None
    device_map: Mapping[str, Device] = field(default_factory=dict)

    def entry(self, path: str) -> str | None:
        """The key of `device_map` that covers the submodule at `path`."""
        return next((prefix for prefix in prefixes(path) if prefix in self.device_map), None)

    def device_for(self, entry: str | None) -> Device | None:
        return self.device if entry is None else self.device_map[entry]

    def describe(self, entry: str | None) -> str:
        return f"device='{self.device}'" if entry is None else f"device_map[{entry!r}]"


def paths_of(function: func.FuncOp) -> list[str]:
    """Those of its submodules and tensors."""
    listed = [function.attributes.get(key) for key in ("devir.modules", "devir.tensors")]
    if isinstance(listed[0], ir.ArrayAttr):
        paths = (path for each in listed if isinstance(each, ir.ArrayAttr) for path in each)
        return [path.value for path in paths if isinstance(path, ir.StringAttr)]
    operations = list(nested_operations(function.operation))
    return [*(module_path_of(operation.location) for operation in operations), *map(weight_name, operations)]


def weight_name(operation: ir.Operation) -> str:
    return weight_origin(operation.attributes["key"].value) if operation.name == "devir.weight" else ""


def check_paths(option: str, named: Iterable[str], paths: Iterable[str], instead: str) -> None:
    """Refuse what `option` has `named` outside the model's `paths`. `instead` serves a model with none."""
    known = {prefix for path in paths for prefix in prefixes(path)} - {""}
    problems = [
        f"{option} names {path!r}, which is not a submodule; {_advice(path, sorted(known), instead)}"
        for path in named
        if path and path not in known
    ]
    if problems:
        raise ArgumentError("\n".join(problems))


def _advice(path: str, known: list[str], instead: str) -> str:
    if not known:
        return f"this model has none, so use {instead} or the key ''"
    inner = sorted((other for other in known if other.endswith(f".{path}")), key=len)
    nearest = inner or difflib.get_close_matches(path, known, n=1, cutoff=0)
    return f"did you mean {nearest[0]!r}?"
