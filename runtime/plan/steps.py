"""What a plan does, in order, on every call."""

from __future__ import annotations

from devir.runtime.device import CPU, Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import ExecutionError
from devir.runtime.plan.bindings import Slot
from devir.runtime.plan.records import Located, record
from devir.runtime.plan.routine import Routine

SHORTEST_GRAPH = 2


@record("stream")
class Stream:
    """A queue whose work runs in order. The CPU has one, which is the host itself."""

    device: Device
    role: str = "compute"  # or, on a GPU, "upload" or "download"

    def __str__(self) -> str:
        return str(self.device) if self.role == "compute" else f"{self.device}/{self.role}"

    @staticmethod
    def of(device: Device) -> Stream:
        """Where a device's kernels run. The host itself waits for those of a device without streams."""
        return Stream(device) if device.type.has_streams else HOST

    @staticmethod
    def of_copy(source: Device, target: Device, background: bool = True) -> Stream:
        if not background:
            return Stream.of(source if target.is_cpu else target)
        if target.type.has_streams and (source.is_cpu or source.type is target.type):
            return Stream(target, "upload")
        return Stream(source, "download") if source.type.has_streams and target.is_cpu else HOST


HOST = Stream(CPU)


@record("provenance")
class Provenance:
    """Where a kernel or a copy came from. `result` is a kernel's type, and `reason` is why a copy exists."""

    source: Located = ""
    module: str = ""
    ops: tuple[str, ...] = ()
    result: str = ""
    reason: Located = ""


UNKNOWN = Provenance()


@record("allocate")
class Allocate:
    """Fresh memory that the caller will own, as a result."""

    slot: Slot
    nbytes: Slot
    device: Device


@record("record")
class Record:
    """The event happens once the work that is now in a GPU's `stream` has ended."""

    event: int
    stream: Stream


@record("wait")
class Wait:
    """Later work in `stream` starts after the event."""

    event: int
    stream: Stream


@record("copy")
class Copy:
    """In the `background` it has a stream apart from the kernels, and only events order it with them."""

    source: Slot
    target: Slot
    nbytes: Slot
    source_device: Device
    target_device: Device
    location: Located = ""
    provenance: Provenance = UNKNOWN
    background: bool = True

    @property
    def stream(self) -> Stream:
        return Stream.of_copy(self.source_device, self.target_device, self.background)

    @property
    def reads(self) -> tuple[Slot, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Slot, ...]:
        return (self.target,)


@record("launch")
class Launch:
    """Runs a kernel, which is given the buffers `writes` and `reads`, and then `scalars`.

    What `geometry` means is up to the device type. `extents` are the bytes of the buffers, if it needs them.
    A kernel that meets bad data stays within its buffers, and reports the position of a fault, from 1.
    """

    kernel: str
    device: Device
    geometry: tuple[Slot, ...]
    writes: tuple[Slot, ...]
    reads: tuple[Slot, ...] = ()
    extents: tuple[Slot, ...] = ()
    scalars: tuple[Slot, ...] = ()
    faults: tuple[Located, ...] = ()
    location: Located = ""
    provenance: Provenance = UNKNOWN

    @property
    def arguments(self) -> tuple[Slot, ...]:
        return self.writes + self.reads + self.scalars

    def error(self, fault: int) -> ExecutionError:
        message = self.faults[fault - 1]
        return ExecutionError(message if message.startswith(self.location) else f"{self.location}: {message}")


@record("library_call")
class LibraryCall:
    """The operands of `routine` are slots."""

    routine: Routine
    device: Device
    location: Located = ""
    provenance: Provenance = UNKNOWN

    @property
    def kernel(self) -> str:
        return self.routine.tag

    @property
    def writes(self) -> tuple[Slot, ...]:
        return tuple(self.routine.flattened()[0])

    @property
    def reads(self) -> tuple[Slot, ...]:
        return tuple(self.routine.flattened()[1])


@record("graph")
class Graph:
    """Work in a GPU's compute stream, which is launched as one once its sizes have come before."""

    steps: tuple[Copy | Launch | LibraryCall, ...]

    @property
    def stream(self) -> Stream:
        return stream_of(self.steps[0])


@record("read_scalar")
class ReadScalar:
    """The one element of the CPU buffer `source`, as an int64 or a float64, for a kernel to take by value."""

    slot: Slot
    source: Slot
    dtype: DType


@record("check_faults")
class CheckFaults:
    """Ends the call with the first fault of the GPUs' launches that the host has waited for."""


Step = Allocate | CheckFaults | Copy | Graph | Launch | LibraryCall | ReadScalar | Record | Wait


def stream_of(step: Step) -> Stream:
    if isinstance(step, Launch | LibraryCall):
        return Stream.of(step.device)
    return step.stream if isinstance(step, Copy | Graph | Record | Wait) else HOST
