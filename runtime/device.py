"""Device names, and the default device."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import numbers
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from devir.runtime.errors import ArgumentError

if TYPE_CHECKING:
    from devir.runtime.execute.backend import Backend

MAX_INDEX = 127


class DeviceType(enum.IntEnum):
    """A kind of device, numbered as in PyTorch. It also compares equal to its name, "cpu" or "cuda"."""

    CPU = 0
    CUDA = 1

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __eq__(self, other: object) -> bool:
        return str(self) == other if isinstance(other, str) else int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    @property
    def backend(self) -> Backend:
        return _backends[self]

    @property
    def has_streams(self) -> bool:
        return _backends[self].has_streams

    @staticmethod
    def all() -> list[DeviceType]:
        return list(_backends)

    @staticmethod
    def of(spec: Any) -> DeviceType:
        """The type for a name in any case, or for its number."""
        for device_type in _backends:
            if isinstance(spec, str) and spec.strip().upper() == device_type.name:
                return device_type
            if _is_integer(spec) and spec == device_type.value:
                return device_type
        raise ArgumentError(f"unknown device type {spec!r}; use 'cpu' or 'cuda'")


# The package's `__init__` gives the two that are built in their back ends.
_backends: dict[DeviceType, Any] = dict.fromkeys(DeviceType)


def register_device_type(name: str, number: int, backend: Backend) -> DeviceType:
    """From now on "name" and "name:N" are devices, on which `backend` runs programs."""
    if (device_type := DeviceType.__members__.get(name.upper())) is None:
        device_type = int.__new__(DeviceType, number)
        device_type._name_, device_type._value_ = name.upper(), number
    _backends[device_type] = backend
    return device_type


@dataclass(frozen=True)
class Device:
    """A device type and an index. The index is None in a bare `cuda`, which means the default ordinal."""

    type: DeviceType = DeviceType.CPU
    index: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", DeviceType.of(self.type))
        if self.type is DeviceType.CPU:
            if self.index not in (None, 0):
                raise ArgumentError(
                    f"there is no device 'cpu:{self.index}'; the CPU has index 0, so use 'cpu'"
                )
            object.__setattr__(self, "index", 0)
        elif self.index is not None:
            object.__setattr__(self, "index", _checked_ordinal(self.index))

    def __str__(self) -> str:
        return str(self.type) if self.is_cpu or self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"Device('{self}')"

    @property
    def is_cpu(self) -> bool:
        return self.type is DeviceType.CPU

    def resolved(self, ordinal: int | None = None) -> Device:
        """This device with an index: its own, else `ordinal`, else the default ordinal."""
        if self.index is not None:
            return self
        return Device(self.type, get_default_device_ordinal() if ordinal is None else ordinal)

    @staticmethod
    def of(spec: Any) -> Device:
        """The Device for a name such as "cuda:1", or for a `torch.device`."""
        if isinstance(spec, Device):
            return spec
        match = re.fullmatch(r"(\w+)(?::(-?[0-9]{1,18}))?", str(spec).strip().lower())
        if not match or match[1] not in DeviceType.all():
            raise ArgumentError(
                f"unknown device {spec!r}; use 'cpu', 'cuda' or 'cuda:N' with N from 0 to {MAX_INDEX}"
            )
        return Device(DeviceType.of(match[1]), None if match[2] is None else int(match[2]))


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _checked_ordinal(ordinal: Any) -> int:
    if not _is_integer(ordinal) or not 0 <= ordinal <= MAX_INDEX:
        raise ArgumentError(f"device ordinal {ordinal!r} is not valid; use an integer from 0 to {MAX_INDEX}")
    return int(ordinal)


CPU = Device()


@dataclass
class _Defaults:
    type: DeviceType
    ordinal: int


_process_defaults = _Defaults(DeviceType.CPU, 0)
_scoped_defaults: contextvars.ContextVar[_Defaults] = contextvars.ContextVar("devir_default_device")


def _defaults() -> _Defaults:
    return _scoped_defaults.get(_process_defaults)


def _defaults_to_change() -> _Defaults:
    # Tasks started inside a block inherit its object, so a change goes to a copy.
    if _defaults() is not _process_defaults:
        _scoped_defaults.set(replace(_defaults()))
    return _defaults()


def get_default_device_ordinal() -> int:
    """The index that a bare `cuda` stands for. It starts at 0 and is read when compiling."""
    return _defaults().ordinal


def set_default_device_ordinal(ordinal: int) -> None:
    """Set the default ordinal for the process or, inside `default_device`, until that block ends."""
    _defaults_to_change().ordinal = _checked_ordinal(ordinal)


def get_default_device_type() -> DeviceType:
    """The type of the device that open function arguments and results take. It starts as CPU."""
    return _defaults().type


def set_default_device_type(device_type: str | int) -> None:
    """Set the default type for the process or, inside `default_device`, until that block ends."""
    _defaults_to_change().type = DeviceType.of(device_type)


def get_default_device() -> Device:
    return Device(get_default_device_type()).resolved()


@contextlib.contextmanager
def default_device(device: Any) -> Iterator[None]:
    """Make `device` the default inside the block, for this thread or task only."""
    device = Device.of(device)
    ordinal = get_default_device_ordinal() if device.is_cpu or device.index is None else device.index
    token = _scoped_defaults.set(_Defaults(device.type, ordinal))
    try:
        yield
    finally:
        _scoped_defaults.reset(token)
