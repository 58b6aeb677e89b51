"""What a plan works out once for each set of its arguments' sizes and scalars."""

from __future__ import annotations

from devir.runtime.device import Device
from devir.runtime.plan.records import Located, record

Slot = int

# A kernel that meets bad data stores a fault number here: 1 for the first of its launch's `faults`.
FAULT_SLOT: Slot = 0
# Of arenas, weights and the offsets within an arena.
ALIGNMENT = 256
# Of every buffer that a GPU's kernel is given.
GPU_ALIGNMENT = 16


@record("literal")
class Literal:
    slot: Slot
    value: int | float


@record("dim")
class Dim:
    """The size of dimension `dim` of the argument at position `argument`."""

    slot: Slot
    argument: int
    dim: int


@record("arithmetic")
class Arithmetic:
    """`operation` is a key of `devir.runtime.plan.scalars.OPERATIONS`."""

    slot: Slot
    operation: str
    operands: tuple[Slot, ...]


@record("check")
class Check:
    """Rejects the call unless `condition` is true. Its message is `parts` with `values` between them."""

    condition: Slot
    parts: tuple[Located, ...]
    values: tuple[Slot, ...]


@record("weight")
class Weight:
    """The address of `Executable.weights[name]` on `device`."""

    slot: Slot
    name: str
    device: Device


@record("state")
class State:
    """The address of memory that lasts from call to call. It starts as the CPU weight `initial`, or zeros.

    The entries of a program share the state of one name.
    """

    slot: Slot
    name: str
    nbytes: int
    device: Device
    initial: str | None


@record("arena")
class Arena:
    """A device's scratch memory for one call."""

    slot: Slot
    nbytes: Slot
    device: Device


@record("view")
class View:
    """The address `offset` bytes into an arena."""

    slot: Slot
    arena: Slot
    offset: Slot


Binding = Literal | Dim | Arithmetic | Check | Weight | State | Arena | View
