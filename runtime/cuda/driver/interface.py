"""All that the runtime asks of CUDA. CuPy and the emulator each implement it."""

from __future__ import annotations

import abc
import enum
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from devir.runtime.errors import DeviceError
from devir.runtime.memory.layout import StridedView
from devir.runtime.plan import CudaCode

if TYPE_CHECKING:
    from devir.runtime.cuda.libraries.routine import CudaRoutine

# CUDA's legacy default stream, of whichever device is current.
DEFAULT_STREAM = 0


class Geometry(NamedTuple):
    blocks: int
    threads: int  # in each block
    shared_bytes: int = 0  # of dynamic shared memory, for each block


class Extents(NamedTuple):
    """The bytes of the buffers that follow a kernel's fault word. Only the emulator looks at them."""

    written: Sequence[int] = ()
    read: Sequence[int] = ()


class Direction(enum.IntEnum):
    """As `cudaMemcpyKind`."""

    UPLOAD = 1
    DOWNLOAD = 2
    WITHIN = 3


@dataclass(frozen=True)
class Properties:
    name: str
    memory: int
    capability: tuple[int, int] | None

    def __str__(self) -> str:
        capability = ", compute capability {}.{}".format(*self.capability) if self.capability else ""
        return f"{self.name}, {self.memory / 2**30:.3g} GiB{capability}"


class Handle:
    """Something that the driver made, usually a number. It is destroyed with the last reference to this."""

    __slots__ = ("_destroy", "value")

    def __init__(self, value: Any, destroy: Callable[[Any], object]) -> None:
        self.value, self._destroy = value, destroy

    def __del__(self) -> None:
        self._destroy(self.value)


class CaptureInvalidated(DeviceError):
    """Other code did what CUDA forbids during a capture, such as waiting for the whole device."""


class _Selected:
    """Not a generator, since every call that makes a CuPy result enters one."""

    __slots__ = ("_driver", "_ordinal", "_previous")

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self._driver, self._ordinal = driver, ordinal

    def __enter__(self) -> None:
        self._previous = self._driver.selection()
        self._driver.select(self._ordinal)

    def __exit__(self, *error: object) -> None:
        self._driver.restore(self._previous)


class Driver(abc.ABC):
    """Methods act on the thread's current device, and raise DeviceError when CUDA fails.

    Those that take a stream only queue work in it. Memory and objects may be dropped, by any thread and by
    the garbage collector, while queued work still uses them, if a fence has been recorded after that work.
    """

    is_emulated: bool
    count: int

    @abc.abstractmethod
    def properties(self, ordinal: int) -> Properties:
        """It does not start the device."""

    @abc.abstractmethod
    def free_memory(self, ordinal: int) -> int:
        """The bytes that nothing has allocated. It starts the device."""

    @abc.abstractmethod
    def select(self, ordinal: int) -> None:
        """Make a device current."""

    @abc.abstractmethod
    def selection(self) -> Any:
        """What `restore` needs to bring back the current device, without starting one that is not in use."""

    @abc.abstractmethod
    def restore(self, selection: Any) -> None: ...

    def on(self, ordinal: int) -> _Selected:
        """Make a device current for a block."""
        return _Selected(self, ordinal)

    @abc.abstractmethod
    def allocate(self, nbytes: int, pinned: bool) -> Handle:
        """Device memory, or host memory that every device can copy in the background. Raises MemoryError."""

    @abc.abstractmethod
    def new_stream(self) -> Handle:
        """One that is not ordered with the default stream."""

    @abc.abstractmethod
    def new_event(self, timed: bool = False) -> Any: ...

    @abc.abstractmethod
    def new_fence(self) -> Any:
        """An event. Nothing that is dropped is destroyed until its latest record has happened."""

    @abc.abstractmethod
    def record(self, event: Any, stream: int, external: bool = False) -> None:
        """`external` is for a stream that is being captured: each launch of the graph then does this."""

    @abc.abstractmethod
    def wait(self, event: Any, stream: int, external: bool = False) -> None:
        """For the event's latest `record`, if any, which may be on another device."""

    @abc.abstractmethod
    def finish_event(self, event: Any) -> None:
        """Make the host wait."""

    @abc.abstractmethod
    def finish_stream(self, stream: int) -> None:
        """Make the host wait."""

    @abc.abstractmethod
    def seconds_between(self, start: Any, end: Any) -> float:
        """Of two timed events that have happened."""

    @abc.abstractmethod
    def copy(self, target: int, source: int, nbytes: int, direction: Direction, stream: int) -> None:
        """With host memory that is not pinned, it may make the host wait."""

    @abc.abstractmethod
    def copy_from_peer(self, target: int, source: int, peer: int, nbytes: int, stream: int) -> None: ...

    @abc.abstractmethod
    def clear(self, address: int, nbytes: int, stream: int) -> None: ...

    @abc.abstractmethod
    def gather(self, target: int, source: int, view: StridedView, stream: int) -> None:
        """Make a dense copy of a view that is not empty."""

    @abc.abstractmethod
    def load(self, code: CudaCode, names: Sequence[str]) -> dict[str, Any]:
        """The kernels of these names."""

    @abc.abstractmethod
    def launch(
        self, kernel: Any, geometry: Geometry, pointers: array[int], extents: Extents, stream: int
    ) -> None:
        """`pointers` lead to the parameters, which are read at once."""

    @abc.abstractmethod
    def open_library(self, library: Any, most: int | None = None) -> Any:
        """What `call` needs for a routine's `library`, with at most so many bytes of workspace.

        One call of a program at a time may use it.
        """

    @abc.abstractmethod
    def call(self, routine: CudaRoutine, opened: Any, stream: int) -> None:
        """The routine holds addresses and numbers."""

    @abc.abstractmethod
    def capture_of(self, stream: int) -> int | None:
        """The number of the capture that a stream is part of, if any."""

    @abc.abstractmethod
    def kernel_node(self, kernel: Any, geometry: Geometry, pointers: array[int], extents: Extents) -> Any:
        """A launch for `instantiate` and `update`, each of which reads the parameters anew."""

    @abc.abstractmethod
    def capture(self, enqueue: Callable[[int], object], stream: int) -> Any:
        """A node of the work that `enqueue` puts in `stream`, or None if it puts none. None of it runs yet.

        Raises CaptureInvalidated.
        """

    @abc.abstractmethod
    def instantiate(self, nodes: Sequence[Any]) -> Any:
        """A graph that runs the nodes in order."""

    @abc.abstractmethod
    def update(self, graph: Any, position: int, node: Any) -> bool:
        """Replace a node for later replays. False means that the two differ too much; drop the graph."""

    @abc.abstractmethod
    def replay(self, graph: Any, stream: int) -> None: ...
