"""The attributes that host ops have and tensor ops do not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from devir.dialect.definition.codec import CODECS, Codec
from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import ir
from devir.dialect.types import from_mlir, to_mlir
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError
from devir.runtime.plan import Stream

Options: TypeAlias = Mapping[str, bool | int | str]

_STRING = CODECS["str"]


class KernelSymbol(NamedTuple):
    module: str
    name: str

    def __str__(self) -> str:
        return f"@{self.module}::@{self.name}"


def _read_symbol(attribute: ir.Attribute) -> KernelSymbol:
    if len(attribute.value) != 2:
        raise Invalid(f"needs a kernel as @module::@name, but got {attribute}")
    return KernelSymbol(*attribute.value)


def _read_strings(attribute: ir.Attribute) -> tuple[str, ...]:
    if not all(isinstance(item, ir.StringAttr) for item in attribute):
        raise Invalid(f"needs a list of strings, but got {attribute}")
    return tuple(map(_STRING.read, attribute))


def dtype_named(name: str) -> DType:
    if name not in DType.__members__:
        raise Invalid(f"has the unknown dtype {name!r}; use one of {', '.join(DType.__members__)}")
    return DType[name]


def _read_stream(attribute: ir.Attribute) -> Stream:
    name = _STRING.read(attribute)
    device, _, role = name.partition("/")
    try:
        stream = Stream(Device.of(device), role or "compute")
    except ArgumentError:
        stream = None
    roles = ("", "upload", "download") if stream and not stream.device.is_cpu else ("",)
    if stream is None or stream.device.index is None or role not in roles:
        raise Invalid(f"has the unknown stream {name!r}; use cpu, cuda:N, cuda:N/upload or cuda:N/download")
    return stream


def _write_options(options: Options) -> ir.Attribute:
    return ir.DictAttr.get({key: CODECS[type(value).__name__].write(value) for key, value in options.items()})


def _read_options(attribute: ir.Attribute) -> Options:
    def read(value: ir.Attribute) -> Any:
        for codec in (CODECS["bool"], CODECS["int"], _STRING):
            if isinstance(value, codec.kind):
                return codec.read(value)
        raise Invalid(f"needs options that are booleans, integers or strings, but got {value}")

    return {entry.name: read(attribute[entry.name]) for entry in attribute}


def _as_string(value: object) -> ir.Attribute:
    return ir.StringAttr.get(str(value))


CODECS |= {
    "KernelSymbol": Codec(
        "a symbol", ir.SymbolRefAttr, lambda symbol: ir.SymbolRefAttr.get(symbol), _read_symbol
    ),
    "tuple[str, ...]": Codec(
        "a list of strings",
        ir.ArrayAttr,
        lambda texts: ir.ArrayAttr.get(list(map(_as_string, texts))),
        _read_strings,
    ),
    "DType": Codec("a dtype's name", ir.StringAttr, _as_string, lambda name: dtype_named(_STRING.read(name))),
    "Stream": Codec("a stream's name", ir.StringAttr, _as_string, _read_stream),
    "TensorType": Codec(
        "a tensor type",
        ir.TypeAttr,
        lambda tensor: ir.TypeAttr.get(to_mlir(tensor)),
        lambda attribute: from_mlir(attribute.value),
    ),
    "Options": Codec("a dictionary", ir.DictAttr, _write_options, _read_options),
}
