"""The host functions of the lowered IR as plain data, so that they run without MLIR.

Each SSA value of a host function is a slot: an index into a frame of 64-bit words. A slot holds an integer,
the bits of a float64, or a buffer's address. Every buffer is dense and row-major.
"""

from devir.runtime.plan.bindings import (
    ALIGNMENT,
    FAULT_SLOT,
    GPU_ALIGNMENT,
    Arena,
    Arithmetic,
    Binding,
    Check,
    Dim,
    Literal,
    Slot,
    State,
    View,
    Weight,
)
from devir.runtime.plan.executable import (
    Argument,
    Budget,
    Code,
    CpuCode,
    CudaCode,
    Examples,
    Executable,
    Plan,
    Result,
    default_entry,
)
from devir.runtime.plan.steps import (
    HOST,
    SHORTEST_GRAPH,
    Allocate,
    CheckFaults,
    Copy,
    Graph,
    Launch,
    LibraryCall,
    Provenance,
    ReadScalar,
    Record,
    Step,
    Stream,
    Wait,
    stream_of,
)
