"""A program's plans, with the code and the weights that they use."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import field
from typing import Any

from numpy.typing import NDArray

from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.plan.bindings import Binding, Slot
from devir.runtime.plan.forecast import Forecast
from devir.runtime.plan.records import record
from devir.runtime.plan.steps import Allocate, Graph, ReadScalar, Step


@record("argument")
class Argument:
    """A tensor, or a Python scalar if `device` is None. None in `shape` is a size known only at the call."""

    slot: Slot
    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    device: Device | None
    written: bool = False


@record("result")
class Result:
    """A tensor, or a Python scalar if `device` is None. A tensor's slot is that of an `Allocate`."""

    slot: Slot
    dtype: DType
    shape: tuple[Slot, ...]
    device: Device | None


@record("examples")
class Examples:
    """The sizes at which a plan is explained."""

    shapes: tuple[tuple[int, ...], ...]  # of the arguments
    symbols: dict[str, int]
    view_bytes: dict[Slot, int]
    devices: dict[str, Device]  # by the name that reasons use, which loading onto other GPUs leaves alone
    forecast: Forecast | None = None


@record("plan")
class Plan:
    """One entry of a program."""

    name: str
    slots: int
    arguments: tuple[Argument, ...]
    results: tuple[Result, ...]
    bindings: tuple[Binding, ...]
    steps: tuple[Step, ...]
    examples: Examples | None = field(default=None, repr=False)

    def flat_steps(self) -> list[Step]:
        """With the steps of each graph in its place."""
        return [
            inner for step in self.steps for inner in (step.steps if isinstance(step, Graph) else (step,))
        ]

    def varying_slots(self) -> set[Slot]:
        """Those that may differ between two calls with the same sizes and scalar arguments."""
        tensors = {argument.slot for argument in self.arguments if argument.device is not None}
        return tensors | {step.slot for step in self.steps if isinstance(step, Allocate | ReadScalar)}

    def devices(self) -> list[Device]:
        """Those on which it has memory or a stream."""
        places = (getattr(step, "stream", step) for step in self.steps)
        parts = (*self.arguments, *self.results, *self.bindings, *places)
        return list(dict.fromkeys(device for part in parts if (device := getattr(part, "device", None))))


def default_entry(names: Collection[str]) -> str | None:
    """The entry that a program runs when it is called without naming one."""
    choices = [name for name in ("main", "forward") if name in names] or list(names) * (len(names) == 1)
    return next(iter(choices), None)


class Code:
    """A record that holds the machine code of one device type's kernels."""


@record("cpu_code")
class CpuCode(Code):
    """Relocatable objects that need only the C library, libm and pthreads.

    `kernels` together define every kernel, as
        void kernel(int64_t *frame, const int64_t *argument_slots, int64_t begin, int64_t end);
    `pool` is the same for all programs, and defines
        void *devir_pool_create(int64_t threads);
        void devir_pool_destroy(void *pool);
        int64_t devir_run(void *pool, int64_t *frame, const int64_t *commands);
    A launch's geometry is the number of work items, and the fewest that a thread takes. A command is the
    words: kernel address, those two slots, argument count, argument slots.
    A zero word ends the list. `devir_run` returns 0, or stops at the first command that sets FAULT_SLOT
    and returns its position, counting from 1. Any number of threads may call it on one pool, each with a
    frame of its own. The pools of version-1 files have no `devir_pool_destroy`.
    """

    kernels: tuple[bytes, ...]
    pool: bytes
    triple: str
    features: tuple[str, ...]  # LLVM's names for the instruction sets that the code needs


@record("cuda_code")
class CudaCode(Code):
    """`ptx` are modules that together define every kernel. If it is empty, `no_ptx` says why. A kernel may
    be in several, for different architectures.

    `emulated` has each kernel as instrumented LLVM IR text, in UTF-8, which an emulated GPU compiles for the
    host when it first needs it. Version-1 files have plain modules instead, as `version_1_ir`.

    Every parameter of a kernel has 8 bytes. The first is the address of an int64 fault word in device memory,
    which a kernel without faults leaves alone, and the launch's arguments follow. A launch's geometry is the
    number of blocks, which may be 0, the threads in each, and the bytes of its dynamic shared memory, if any.
    """

    ptx: tuple[str, ...]
    no_ptx: str
    emulated: dict[str, bytes]
    version_1_ir: tuple[bytes, ...] = ()


@record("budget")
class Budget:
    """The most that a program may hold on a GPU, and how much of that libraries may have as workspace."""

    nbytes: int
    workspace: int


@record("executable")
class Executable:
    """Everything that the compiler hands to the runtime."""

    entries: tuple[Plan, ...]
    code: dict[str, Code] = field(repr=False)  # by device type
    weights: dict[str, NDArray[Any]] = field(repr=False)
    budgets: dict[Device, Budget] = field(default_factory=dict)

    def devices(self) -> list[Device]:
        return list(dict.fromkeys(device for plan in self.entries for device in plan.devices()))
