"""What `device=` and `device_map=` ask for."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from devir.runtime.device import Device, DeviceType
from devir.runtime.errors import ArgumentError

AUTO = "auto"


def device_option(spec: Any, what: str) -> Device:
    """A device as a user gives it. A number is a CUDA ordinal, as in PyTorch and Hugging Face."""
    try:
        if isinstance(spec, numbers.Integral) and not isinstance(spec, bool):
            return Device(DeviceType.CUDA, int(spec))
        return Device.of(spec)
    except ArgumentError as error:
        raise ArgumentError(f"{what}: {error}") from None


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

    def check_paths(self, paths: Collection[str]) -> None:
        known = {prefix for path in paths for prefix in prefixes(path)} - {""}
        problems = [
            f"device_map names {path!r}, which is not a submodule; {_advice(path, sorted(known))}"
            for path in self.device_map
            if path and path not in known
        ]
        if problems:
            raise ArgumentError("\n".join(problems))


def _advice(path: str, known: list[str]) -> str:
    if not known:
        return "this model has none, so use device= or the key ''"
    inner = sorted((other for other in known if other.endswith(f".{path}")), key=len)
    nearest = inner or difflib.get_close_matches(path, known, n=1, cutoff=0)
    return f"did you mean {nearest[0]!r}?"
