"""What the runtime asks of a device type."""

from __future__ import annotations

import abc
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from devir.runtime.device import Device
from devir.runtime.interop.adapter import Adapter, Allocation, Maker, Signature
from devir.runtime.memory.allocator import Allocator
from devir.runtime.plan import Executable, Launch, Plan, Step

# Runs some steps on one frame. It may return the position among them, from 1, of a launch that has put the
# number of a fault in FAULT_SLOT.
Action = Callable[[], int | None]
# Takes a plan's arguments, and gives its results.
Run = Callable[[Sequence[Any]], list[Any]]


class Batch(NamedTuple):
    """Steps that one action runs. `bind` gives that action for the words of a frame."""

    steps: Sequence[Any]
    bind: Callable[[array[int]], Action]


class Session(abc.ABC):
    """A device type's part in the calls of one context, which come one at a time."""

    is_emulated = False

    @abc.abstractmethod
    def prepare(self, plan: Plan, steps: Sequence[Any]) -> list[Batch]:
        """For steps of this device type that follow each other. It is given a plan's in their order."""

    def wrap(self, plan: Plan, run: Run) -> Run:
        """`run`, with what must happen around it whether it ends well or not."""
        return run

    def brackets(
        self, plan: Plan, key: Sequence[Signature], adapter: Adapter
    ) -> tuple[list[Action], list[Action]]:
        """What comes before and after the steps of a call. `adapter` is that of its results."""
        return [], []

    def maker(self, adapter: Adapter, result: Allocation) -> Maker | None:
        """For results in the memory of the caller's library. Without one, devir allocates them."""
        return None

    def check_faults(self) -> None:  # noqa: B027
        """Raise for the first fault of the launches that the host has waited for. Only streams need it."""

    def finish(self) -> None:  # noqa: B027
        """Wait for the work that the calls so far have queued."""

    @property
    def captured_calls(self) -> int:
        """How many calls went into a graph of the caller's, which may replay them at any time."""
        return 0

    def timed(self, action: Action, step: Step) -> tuple[int | None, float]:
        """What the action of one step returns, and its seconds."""
        start = time.perf_counter()
        return action(), time.perf_counter() - start


class Backend(abc.ABC):
    """The runtime's record of a device type. `register_device_type` makes it known."""

    # Whether the host only queues its kernels and copies, which events then order.
    has_streams = False

    @abc.abstractmethod
    def allocator(self, device: Device) -> Allocator:
        """Raises DeviceError if the device is missing."""

    def host_allocator(self, device: Device) -> Allocator | None:
        """The host memory that `device` can copy in the background, if that is not any."""
        return None

    def check(self, code: Any) -> None:  # noqa: B027
        """Raise if it is already certain that this machine cannot run the code. It starts no device."""

    @abc.abstractmethod
    def load(self, code: Any, launches: Sequence[Launch]) -> Any:
        """The kernels of these launches, of which there is at least one."""

    @abc.abstractmethod
    def session(self, executable: Executable, kernels: Any, threads: int) -> Session:
        """`kernels` is what `load` gave, or None if the program launches nothing on this device type."""
