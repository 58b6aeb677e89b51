"""The ops that do not compute a tensor from tensors: those on sizes, and those of the lowered IR."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from devir.dialect.definition.codec import check_readable, read_attribute
from devir.dialect.definition.op import checked_dim
from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import ext, ir
from devir.dialect.types import ScalarType, device_of, from_mlir
from devir.runtime.device import CPU, MAX_INDEX, Device
from devir.runtime.dtypes import DType
from devir.runtime.plan import Stream

_KINDS = {"t": "tensor", "b": "buffer", "n": "index", "c": "i1", "i": "i64", "f": "f64"}


def _kind(mlir_type: ir.Type) -> str:
    if isinstance(from_mlir(mlir_type), ScalarType):
        return next(letter for letter, name in _KINDS.items() if name == str(mlir_type))
    return "t" if isinstance(mlir_type, ir.RankedTensorType) else "b"


@dataclass(frozen=True)
class Form:
    """`operands` and `results` are letters of `_KINDS`, each of which may have a `*` or `?`."""

    doc: str
    operands: str
    results: str = ""
    attributes: dict[str, str] = field(default_factory=dict)
    traits: list[Any] = field(default_factory=list)
    regions: int = 0
    internal: bool = True

    def verify(self, operation: ir.Operation) -> None:
        for what, pattern in (("operands", self.operands), ("results", self.results)):
            if not re.fullmatch(pattern, "".join(_kind(value.type) for value in getattr(operation, what))):
                raise Invalid(f"needs the {what} ({spell(pattern)})")
        check_readable(operation.attributes)
        for name, kind in self.attributes.items():
            read_attribute(operation, name, kind)


def groups(pattern: str) -> list[tuple[str, str]]:
    return re.findall(r"(\w)([*?]?)", pattern)


def spell(pattern: str) -> str:
    return ", ".join(_KINDS[kind] + count.replace("*", "...") for kind, count in groups(pattern))


class _Dim(Form):
    def verify(self, operation: ir.Operation) -> None:
        super().verify(operation)
        checked_dim(read_attribute(operation, "dim", "int"), operation.operands[0].type.rank)


class _Check(Form):
    def verify(self, operation: ir.Operation) -> None:
        super().verify(operation)
        if len(message_parts(operation)) != len(operation.operands):
            raise Invalid("needs one index operand after the condition for each {} in its message")


class _Fused(Form):
    def verify(self, operation: ir.Operation) -> None:
        super().verify(operation)
        blocks = operation.regions[0].blocks if len(operation.regions) == 1 else []
        body = list(blocks[0].operations) if len(blocks) == 1 and not blocks[0].arguments else []
        if (
            len(body) < 2
            or body[-1].name != "devir.yield"
            or len(body[-1].operands) != 1
            or list(body[-1].operands) != list(body[-2].results)
        ):
            raise Invalid("needs one block without arguments, which yields the result of its last op")
        if body[-1].operands[0].type != operation.result.type:
            raise Invalid("needs the result type that its body yields")


class _GpuLaunch(Form):
    def verify(self, operation: ir.Operation) -> None:
        super().verify(operation)
        buffers, kinds = _gpu_buffers(operation), "".join(_kind(value.type) for value in operation.operands)
        if not kinds.startswith("n" + "b" * buffers + "n" * buffers):
            raise Invalid("needs the size of each buffer after the buffers")


class _Gemm(Form):
    def verify(self, operation: ir.Operation) -> None:
        super().verify(operation)
        _gpu_buffers(operation)
        if not stated_dtype(operation).is_float:
            raise Invalid("needs a floating-point dtype")


class _Read(Form):
    def verify(self, operation: ir.Operation) -> None:
        super().verify(operation)
        if device_of(operation.operands[0].type) != CPU:
            raise Invalid("needs a buffer on the CPU")
        if stated_dtype(operation).is_float != (self.results == "f"):
            raise Invalid(f"cannot read {stated_dtype(operation)}")


class _Event(Form):
    def verify(self, operation: ir.Operation) -> None:
        super().verify(operation)
        if stated_stream(operation).device.is_cpu and operation.name == "devir_host.record":
            raise Invalid("needs a GPU's stream")


def stated_stream(operation: ir.Operation) -> Stream:
    name = read_attribute(operation, "stream", "str")
    match = re.fullmatch(r"cpu|(cuda:[0-9]{1,3})(?:/(upload|download))?", name)
    if not match or (match[1] and int(match[1].partition(":")[2]) > MAX_INDEX):
        raise Invalid(f"has the unknown stream {name!r}; use cpu, cuda:N, cuda:N/upload or cuda:N/download")
    return Stream(Device.of(match[1] or "cpu"), match[2] or "compute")


def _gpu_buffers(operation: ir.Operation) -> int:
    """How many buffers it has."""
    devices = [device_of(value.type) for value in operation.operands if _kind(value.type) == "b"]
    if len(set(devices)) != 1 or devices[0] in (CPU, None):
        raise Invalid("needs buffers that are all on one GPU")
    return len(devices)


def stated_dtype(operation: ir.Operation) -> DType:
    name = read_attribute(operation, "dtype", "str")
    if name not in DType.__members__:
        raise Invalid(f"has the unknown dtype {name!r}; use one of {', '.join(DType.__members__)}")
    return DType[name]


def message_parts(check: ir.Operation) -> list[str]:
    return read_attribute(check, "message", "str").split("{}")


FORMS = {
    "devir.dim": _Dim(
        "The size of dimension `dim`. It reads no data, so it is on no device.",
        "t",
        "n",
        {"dim": "int"},
        [ext.Pure],
        internal=False,
    ),
    "devir.check": _Check(
        "Rejects the call unless the condition holds. Each `{}` in `message` shows the next `index` operand.",
        "cn*",
        attributes={"message": "str"},
        internal=False,
    ),
    "devir.fused": _Fused("Ops that become one kernel.", "", "t", traits=[ext.Pure], regions=1),
    "devir.yield": Form("Ends a `devir.fused`.", "t", traits=[ir.IsTerminatorTrait]),
    # In the host function a buffer is `memref<?xi8, #devir.device<...>>`: bytes on a device.
    "devir_host.import": Form("The buffer of an argument.", "t", "b", traits=[ext.Pure]),
    "devir_host.export": Form("A buffer as a result, given all its sizes.", "bn*", "t", traits=[ext.Pure]),
    "devir_host.weight": Form("The weight `key`, on its device.", "", "b", {"key": "str"}, [ext.Pure]),
    "devir_host.constant": Form(
        "The constant `value`, on its device.", "", "b", {"value": "Data"}, [ext.Pure]
    ),
    "devir_host.alloc": Form("A fresh buffer of so many bytes.", "n", "b"),
    "devir_host.arena": Form("A device's scratch memory, of so many bytes.", "n", "b"),
    "devir_host.view": Form("The part of an arena from an offset on.", "bn", "b", traits=[ext.Pure]),
    "devir_host.copy": Form("Copies so many bytes from the first buffer to the second.", "bbn"),
    "devir_host.launch": Form(
        "Runs the CPU kernel `kernel`, given the number of work items, the fewest that are worth a thread, "
        "and the kernel's arguments. It writes its first buffer. `faults` describes each way it can fail.",
        "nnb*n*f*",
        attributes={"kernel": "str"},
    ),
    "devir_host.record": _Event(
        "The event `event` happens once the work that is now in `stream` has ended. A GPU's kernels run in "
        "`cuda:N`, copies to it in `cuda:N/upload`, and copies from it to the CPU in `cuda:N/download`.",
        "",
        attributes={"event": "int", "stream": "str"},
    ),
    "devir_host.wait": _Event(
        "Later work in `stream`, which is `cpu` for the host, starts after the event `event`.",
        "",
        attributes={"event": "int", "stream": "str"},
    ),
    "devir_host.gpu_launch": _GpuLaunch(
        "Runs the GPU kernel `kernel` on blocks of `threads`, given the number of blocks, the buffers, the "
        "bytes in each, and the other arguments. It writes its first buffer. `faults` is as for a `launch`.",
        "nb*n*f*",
        attributes={"kernel": "str", "threads": "int"},
    ),
    "devir_host.gemm": _Gemm(
        "cuBLAS's strided-batched `c = op(a) op(b)` on column-major matrices of `dtype`. It is given m, n, k "
        "and the batch count, and then for each of c, a and b the buffer, its bytes, and in elements the "
        "offset, the leading dimension and the stride between matrices. With `unrounded`, c has the "
        "compute type.",
        "nnnn" + "bnnnn" * 3,
        attributes={"dtype": "str", "transpose_a": "bool", "transpose_b": "bool"},
    ),
    "devir_host.read_integer": _Read(
        "The one integer or bool of `dtype` in a CPU buffer, for a kernel to take by value.",
        "b",
        "n",
        {"dtype": "str"},
    ),
    "devir_host.read_float": _Read(
        "The one float of `dtype` in a CPU buffer, for a kernel to take by value.", "b", "f", {"dtype": "str"}
    ),
}
