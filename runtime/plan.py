"""The lowered IR's host function as plain data, so that it runs without MLIR.

Each SSA value of the host function is a slot: an index into a frame of 64-bit words. A slot holds an
integer, the bits of a float64, or a buffer's address. Every buffer is dense and row-major.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from devir.runtime.device import Device
from devir.runtime.dtypes import DType

Slot = int

# A kernel that meets bad data stores a fault number here: 1 for the first of its launch's `faults`.
FAULT_SLOT: Slot = 0
# Of arenas, weights and the offsets within an arena.
ALIGNMENT = 256
# Of every buffer that a GPU's kernel is given.
GPU_ALIGNMENT = 16


@dataclass(frozen=True)
class Argument:
    """A tensor, or a Python scalar if `device` is None. None in `shape` is a size known only at the call."""

    slot: Slot
    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    device: Device | None
    written: bool = False


@dataclass(frozen=True)
class Result:
    """A tensor, or a Python scalar if `device` is None. A tensor's slot is that of an `Allocate`."""

    slot: Slot
    dtype: DType
    shape: tuple[Slot, ...]
    device: Device | None


# Bindings depend only on the arguments' sizes and scalars, so they run once for each set of those.


@dataclass(frozen=True)
class Literal:
    slot: Slot
    value: int | float


@dataclass(frozen=True)
class Dim:
    """The size of dimension `dim` of the argument at position `argument`."""

    slot: Slot
    argument: int
    dim: int


@dataclass(frozen=True)
class Arithmetic:
    """`operation` is a key of `devir.runtime.execute.scalars.OPERATIONS`."""

    slot: Slot
    operation: str
    operands: tuple[Slot, ...]


@dataclass(frozen=True)
class Check:
    """Rejects the call unless `condition` is true. Its message is `parts` with `values` between them."""

    condition: Slot
    parts: tuple[str, ...]
    values: tuple[Slot, ...]


@dataclass(frozen=True)
class Weight:
    """The address of `Executable.weights[name]` on `device`."""

    slot: Slot
    name: str
    device: Device


@dataclass(frozen=True)
class State:
    """The address of memory that lasts from call to call. It starts as the CPU weight `initial`, or zeros."""

    slot: Slot
    name: str
    nbytes: int
    device: Device
    initial: str | None


@dataclass(frozen=True)
class Arena:
    """A device's scratch memory for one call."""

    slot: Slot
    nbytes: Slot
    device: Device


@dataclass(frozen=True)
class View:
    """The address `offset` bytes into an arena."""

    slot: Slot
    arena: Slot
    offset: Slot


Binding = Literal | Dim | Arithmetic | Check | Weight | State | Arena | View


# Steps run in order on every call.


@dataclass(frozen=True)
class Allocate:
    """Fresh memory that the caller will own, as a result."""

    slot: Slot
    nbytes: Slot
    device: Device


@dataclass(frozen=True)
class Stream:
    """A queue whose work runs in order. The CPU has one, which is the host itself."""

    device: Device
    role: str = "compute"  # or, on a GPU, "upload" or "download"

    def __str__(self) -> str:
        return str(self.device) if self.role == "compute" else f"{self.device}/{self.role}"

    @staticmethod
    def of_copy(source: Device, target: Device) -> Stream:
        if not target.is_cpu:
            return Stream(target, "upload")
        return Stream(source) if source.is_cpu else Stream(source, "download")


@dataclass(frozen=True)
class Record:
    """The event happens once the work that is now in a GPU's `stream` has ended."""

    event: int
    stream: Stream


@dataclass(frozen=True)
class Wait:
    """Later work in `stream` starts after the event."""

    event: int
    stream: Stream


@dataclass(frozen=True)
class Copy:
    """It runs in `Stream.of_copy`, and only `Record` and `Wait` order it with other streams."""

    source: Slot
    target: Slot
    nbytes: Slot
    source_device: Device
    target_device: Device
    location: str


@dataclass(frozen=True)
class CpuLaunch:
    """Runs a kernel over `items` work items, of which no thread takes fewer than `grain`."""

    kernel: str
    items: Slot
    grain: Slot
    arguments: tuple[Slot, ...]
    faults: tuple[str, ...]
    location: str


@dataclass(frozen=True)
class CudaLaunch:
    """Runs a kernel on a grid of blocks, unless the grid is empty.

    Every parameter of the kernel has 8 bytes. The first is the address of an int64 fault word in device
    memory, and `arguments` follow. The first `len(extents)` of those are buffers, of so many bytes each and
    aligned to 16. The kernel writes the first buffer and only reads the others.

    A kernel that meets bad data stores a fault number, as a CPU kernel does. Later steps still run, so it
    must stay within its buffers. A kernel without `faults` must leave the word alone.
    """

    kernel: str
    device: Device
    grid: tuple[Slot, Slot, Slot]
    block: tuple[int, int, int]
    arguments: tuple[Slot, ...]
    extents: tuple[Slot, ...]
    faults: tuple[str, ...]
    location: str


@dataclass(frozen=True)
class Matrices:
    """Column-major matrices in a buffer of `extent` bytes. The other numbers count elements.

    Row i, column j of matrix n is at `offset + n * stride + j * leading + i`.
    """

    buffer: Slot
    extent: Slot
    dtype: DType
    offset: Slot
    leading: Slot
    stride: Slot


@dataclass(frozen=True)
class Gemm:
    """cuBLAS's strided-batched `c = op(a) op(b)`, where op(a) is m x k and op(b) k x n.

    `a` and `b` have one float dtype, and `c` has the same or its compute type, which is that of the sums.
    With `accumulate` the product is added to `c`. The runtime skips an empty `c`, takes k = 0 as an empty
    sum, and raises a leading dimension of 0 to 1; cuBLAS's other rules are the compiler's to keep.
    """

    device: Device
    m: Slot
    n: Slot
    k: Slot
    batch: Slot
    a: Matrices
    b: Matrices
    c: Matrices
    transpose_a: bool
    transpose_b: bool
    location: str
    accumulate: bool = False


@dataclass(frozen=True)
class Read:
    """The one element of the CPU buffer `source`, as an int64 or a float64, for a kernel to take by value."""

    slot: Slot
    source: Slot
    dtype: DType


Step = Allocate | Copy | CpuLaunch | CudaLaunch | Gemm | Read | Record | Wait


@dataclass(frozen=True)
class Plan:
    name: str
    slots: int
    arguments: tuple[Argument, ...]
    results: tuple[Result, ...]
    bindings: tuple[Binding, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class CpuCode:
    """Relocatable objects that need only the C library, libm and pthreads.

    `kernels` together define every kernel, as
        void kernel(int64_t *frame, const int64_t *argument_slots, int64_t begin, int64_t end);
    `pool` is the same for all programs, and defines
        void *devir_pool_create(int64_t threads);
        void devir_pool_destroy(void *pool);
        int64_t devir_run(void *pool, int64_t *frame, const int64_t *commands);
    A command is the words: kernel address, `items` slot, `grain` slot, argument count, argument slots.
    A zero word ends the list. `devir_run` returns 0, or stops at the first command that sets FAULT_SLOT
    and returns its position, counting from 1. Any number of threads may call it on one pool, each with a
    frame of its own. The pools of version-1 files have no `devir_pool_destroy`.
    """

    kernels: tuple[bytes, ...]
    pool: bytes
    triple: str
    features: tuple[str, ...]  # LLVM's names for the instruction sets that the code needs


@dataclass(frozen=True)
class CudaCode:
    """`ptx` are modules that together define every kernel. If it is empty, `no_ptx` says why.

    `emulated` are the same modules as the LLVM IR text that the PTX is made from, in UTF-8. An emulated GPU
    compiles them for the host when it first needs them.
    """

    ptx: tuple[str, ...]
    no_ptx: str
    emulated: tuple[bytes, ...]


@dataclass(frozen=True)
class StepNote:
    """Where a kernel or a copy came from. `result` is a kernel's type, and `reason` is why a copy exists."""

    reads: tuple[Slot, ...]
    writes: Slot
    source: str
    module: str
    ops: tuple[str, ...]
    result: str
    reason: str


@dataclass(frozen=True)
class Notes:
    """What explaining a plan needs, and running it does not."""

    shapes: tuple[tuple[int, ...], ...]  # of the example arguments
    symbols: dict[str, int]  # at their examples
    steps: dict[int, StepNote]  # by position among the plan's steps
    views: dict[Slot, int]  # the bytes of each, at the examples
    devices: dict[str, Device]  # by the name that reasons use, which loading onto other GPUs leaves alone


@dataclass(frozen=True)
class Budget:
    """The most that a program may hold on a GPU, and how much of that cuBLAS may have."""

    nbytes: int
    workspace: int


@dataclass(frozen=True)
class Executable:
    """Everything that the compiler hands to the runtime."""

    plan: Plan
    cpu: CpuCode
    weights: dict[str, NDArray[Any]] = field(repr=False)
    cuda: CudaCode | None = None
    notes: Notes | None = field(default=None, repr=False)
    budgets: dict[Device, Budget] = field(default_factory=dict)
