"""The ops of a host function. A buffer is `memref<?xi8, #devir.device<...>>`: bytes on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from devir.dialect.constants import Data, Weights
from devir.dialect.definition.structural import (
    Buffer,
    Float,
    Index,
    Read,
    StructuralOp,
    Tensor,
    Written,
    structural_op,
)
from devir.dialect.diagnostics import Invalid
from devir.dialect.host.attributes import KernelSymbol, Options
from devir.dialect.mlir import ext, ir
from devir.dialect.ops import creation
from devir.dialect.types import TensorType, device_of
from devir.runtime.device import CPU, Device
from devir.runtime.dtypes import DType
from devir.runtime.plan import Stream
from devir.runtime.plan.routine import Routine


class HostOp(StructuralOp):
    """Its effects are its operands that are declared `Read` and `Written`."""

    def read_buffers(self) -> list[ir.Value]:
        return self.operands("Read")

    def written_buffers(self) -> list[ir.Value]:
        return self.operands("Written")

    def runs_in(self) -> Stream | None:
        """None if it touches the contents of no buffer."""
        touched = self.written_buffers() or self.read_buffers()
        return Stream.of(device_holding(touched[0])) if touched else None

    def check(self, operation: ir.Operation) -> None:
        for value in (*self.operands(), *operation.results):
            if isinstance(value.type, ir.MemRefType):
                device_holding(value)


def host_op(operation: ir.Operation) -> HostOp | None:
    return op if isinstance(op := structural_op(operation), HostOp) else None


def maker_of(value: ir.Value) -> HostOp | None:
    """The host op that gives a value."""
    return None if isinstance(value, ir.BlockArgument) else host_op(value.owner.operation)


def device_holding(buffer: ir.Value) -> Device:
    device = device_of(buffer.type)
    if device is None or device.index is None:
        raise Invalid("needs a definite device for each buffer, such as 'cuda:0'")
    return device


class _Address(HostOp):
    """It gives memory that exists already."""

    result_kinds, traits = ("buffer",), (ext.Pure,)


class ToBuffer(_Address, name="devir_host.to_buffer"):
    """The buffer of an argument."""

    tensor: Tensor

    def check(self, operation: ir.Operation) -> None:
        if not isinstance(self.tensor, ir.BlockArgument):
            raise Invalid("needs an argument of the function")
        if device_holding(operation.result) != device_of(self.tensor.type):
            raise Invalid("needs its buffer on the argument's device")


class ToTensor(HostOp, name="devir_host.to_tensor"):
    """A fresh buffer as a result, given all its sizes."""

    result_kinds, traits = ("tensor",), (ext.Pure,)
    buffer: Buffer
    sizes: Sequence[Index]


class ReadOnly(_Address):
    """Data that is known when compiling."""

    def data(self, weights: Weights) -> Data:
        raise NotImplementedError


class Weight(ReadOnly, name="devir_host.weight"):
    """The weight `key`, on its device."""

    key: str
    type: TensorType

    def data(self, weights: Weights) -> Data:
        return creation.Weight(self.key, self.type.shape, self.type.dtype).elements(self.type, weights)


class Constant(ReadOnly, name="devir_host.constant"):
    """The constant `value`, on its device."""

    value: Data

    def data(self, weights: Weights) -> Data:
        return self.value


class Alloc(HostOp, name="devir_host.alloc"):
    """A fresh buffer."""

    result_kinds = ("buffer",)
    nbytes: Index


class Arena(HostOp, name="devir_host.arena"):
    """A device's scratch memory."""

    result_kinds = ("buffer",)
    nbytes: Index


class View(_Address, name="devir_host.view"):
    """The part of an arena from an offset on."""

    arena: Buffer
    offset: Index


class Copy(HostOp, name="devir_host.copy"):
    """Copies bytes, within a device or between two.

    Unless it is in the `background`, a GPU's copy runs in the stream of its kernels.
    """

    source: Read
    target: Written
    nbytes: Index
    background: bool = True

    def runs_in(self) -> Stream:
        return Stream.of_copy(device_holding(self.source), device_holding(self.target), self.background)


class ReadScalar(HostOp, name="devir_host.read_scalar"):
    """The one element of a CPU buffer, as an `f64` or an `index`, for a kernel to take by value."""

    result_kinds = ("index",)
    source: Read
    dtype: DType

    def results(self) -> tuple[str, ...]:
        return ("f64",) if self.dtype.is_float else ("index",)

    def check(self, operation: ir.Operation) -> None:
        if device_of(self.source.type) != CPU:
            raise Invalid("needs a buffer on the CPU")


class Compute(HostOp):
    """Work on the device that holds its buffers. `extents` are their sizes in bytes, those written first."""

    writes: Sequence[Written]
    reads: Sequence[Read]
    extents: Sequence[Index]
    integers: Sequence[Index]

    @property
    def device(self) -> Device:
        return device_holding(self.writes[0])

    def check(self, operation: ir.Operation) -> None:
        buffers = (*self.writes, *self.reads)
        if not self.writes:
            raise Invalid("needs a buffer to write")
        if len(set(map(device_holding, buffers))) > 1:
            raise Invalid("needs buffers that are all on one device")
        if len(self.extents) != len(buffers) and (self.extents or Stream.of(self.device).device != CPU):
            raise Invalid("needs the size of each buffer after the buffers")


class Launch(Compute, name="devir_host.launch"):
    """Runs a kernel, whose parameters are the buffers, the integers and the floats.

    `geometry` says how the work is cut. The CPU takes the number of work items and the fewest that are worth
    a thread, and needs no `extents`. A GPU takes the number of blocks, the threads in each and the bytes
    of its shared memory. `faults` describes each way in which the kernel can fail.
    """

    floats: Sequence[Float]
    geometry: Sequence[Index]
    kernel: KernelSymbol
    faults: tuple[str, ...] = ()


class LibraryCall(Compute, name="devir_host.library_call"):
    """Calls a routine of a vendor's library. The routine's declaration names the operands and the options."""

    routine: str
    options: Options

    @staticmethod
    def calling(routine: Routine) -> LibraryCall:
        """For a routine whose buffers and integers are values of the IR."""
        return LibraryCall(*routine.flattened(), routine.tag, routine.options())

    def bound(self) -> Any:
        """The routine, with values of the IR as its buffers and integers."""
        try:
            return Routine.named(self.routine).of(
                self.writes, self.reads, self.extents, self.integers, self.options
            )
        except ValueError as error:
            raise Invalid(str(error)) from None

    def check(self, operation: ir.Operation) -> None:
        super().check(operation)
        if self.bound().device_type != self.device.type:
            raise Invalid(f"cannot call {self.routine} on {self.device}")


class Record(HostOp, name="devir_host.record"):
    """The event happens once the work that is now in `stream` has ended.

    A GPU's kernels run in `cuda:N`, copies to it in `cuda:N/upload`, and copies from it to the CPU in
    `cuda:N/download`.
    """

    event: int
    stream: Stream

    def check(self, operation: ir.Operation) -> None:
        if Stream.of(self.stream.device).device.is_cpu:
            raise Invalid("needs a GPU's stream")


class Wait(HostOp, name="devir_host.wait"):
    """Later work in `stream`, which is `cpu` for the host, starts after the event."""

    event: int
    stream: Stream


class CheckFaults(HostOp, name="devir_host.check_faults"):
    """Ends the call with the first fault of the GPUs' launches that the host has waited for."""


class Graph(HostOp, name="devir_host.graph"):
    """Work in a GPU's compute stream, which is launched as one once its sizes have come before."""

    traits, has_body = (ir.NoTerminatorTrait,), True

    def check(self, operation: ir.Operation) -> None:
        blocks = operation.regions[0].blocks if len(operation.regions) == 1 else []
        body = [each.operation for each in blocks[0]] if len(blocks) == 1 and not blocks[0].arguments else []
        streams = {op.runs_in() if isinstance(op, Compute | Copy) else None for op in map(host_op, body)}
        stream = streams.pop() if len(streams) == 1 else None
        if stream is None or stream.device.is_cpu or stream.role != "compute":
            raise Invalid("needs one block of launches, library calls and copies in one GPU's compute stream")
