"""Functions of the GPU's kernel module: threads, shuffles, barriers and shared memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from devir.dialect.mlir import gpu, ir, llvm
from devir.lowering.codegen.function import FunctionBuilder, Parameter, parameter_attributes, parameter_types
from devir.lowering.codegen.pointers import POINTER, Pointer
from devir.lowering.codegen.value import Value, emit, register_type, vector_type
from devir.runtime.dtypes import DType

WARP = 32
# The threads of every block.
THREADS = 256
# The widest load or store, and the alignment of every buffer.
VECTOR_BYTES = 16

# These are exact, and the GPU has instructions for them.
_INSTRUCTIONS = {"absf": "fabs"} | {
    name: name for name in ("ceil", "copysign", "floor", "roundeven", "sqrt", "trunc")
}
_SHARED_SPACE = 3


class GpuFunctionBuilder(FunctionBuilder):
    """Grids and blocks have one dimension."""

    name: str
    shared_bytes = 0

    def function(self, name: str, *operands: Value) -> Value:
        dtype = operands[0].dtype
        if name in _INSTRUCTIONS:
            # The conversion to NVVM refuses the LLVM dialect's own ops for these.
            values, intrinsic = [x.value for x in operands], f"llvm.{_INSTRUCTIONS[name]}"
            value = llvm.call_intrinsic(values[0].type, intrinsic, values, [], [])
            return Value(self, value, dtype, operands[0].width)
        symbol = "__nv_" + name.replace("powf", "pow") + ("f" if dtype is DType.float32 else "")
        scalar = register_type(dtype)
        if symbol not in ir.SymbolTable(self.module):
            # A `func.func` would be renamed on its way to NVVM.
            with ir.InsertionPoint.at_block_begin(self.module.regions[0].blocks[0]):
                llvm.LLVMFuncOp(
                    symbol, ir.TypeAttr.get(llvm.FunctionType.get(scalar, [scalar] * len(operands)))
                )

        def call(*scalars: Value) -> Value:
            return Value(self, llvm.call(scalar, [x.value for x in scalars], [], [], callee=symbol), dtype)

        return each_lane(call, *operands)

    def _register(self, read: Callable[..., ir.Value]) -> Value:
        value = emit("arith.index_castui", register_type(DType.int64), read(gpu.Dimension.x))
        return Value(self, value, DType.int64)

    def thread(self) -> Value:
        """Its number within its block."""
        return self._register(gpu.thread_id)

    def block_number(self) -> Value:
        return self._register(gpu.block_id)

    def block_count(self) -> Value:
        return self._register(gpu.grid_dim)

    def grid_loop(self, count: Value) -> contextlib.AbstractContextManager[Value]:
        """Shares the numbers below `count` among all threads, however many there are."""
        return self.loop(self.block_number() * THREADS + self.thread(), count, self.block_count() * THREADS)

    def barrier(self) -> None:
        gpu.barrier()

    def exchange(self, value: Value, bits: int) -> Value:
        """The `value` of the thread whose number differs by `bits`. The whole warp must get here."""

        def word(x: Value) -> Value:
            offset, width = (self.constant(number, DType.int32).value for number in (bits, WARP))
            return Value(self, gpu.shuffle(x.value, offset, width, gpu.ShuffleMode.XOR)[0], DType.int32)

        def scalar(x: Value) -> Value:
            if x.dtype.itemsize < 4:
                return word(x.cast(DType.int32)).cast(x.dtype)
            if x.dtype.itemsize == 4:
                return word(x.bitcast(DType.int32)).bitcast(x.dtype)
            whole = x.bitcast(DType.int64)
            low, high = (word(half.cast(DType.int32)).cast(DType.int64) for half in (whole, whole >> 32))
            return ((high << 32) | (low & 0xFFFFFFFF)).bitcast(x.dtype)

        return each_lane(scalar, value)

    def swap(self, pointer: Pointer, value: Value) -> Value:
        """Stores `value` and gives what was there, as one step among all threads."""
        exchanged = llvm.atomicrmw(
            llvm.AtomicBinOp.xchg,
            pointer.value,
            value.value,
            llvm.AtomicOrdering.monotonic,
            syncscope="device",
        )
        return Value(self, exchanged, value.dtype)

    def shared(self, dtype: DType, count: int) -> Pointer:
        """The start of the block's shared memory, which grows to hold `count` elements."""
        self.shared_bytes = max(self.shared_bytes, count * dtype.itemsize)
        address = llvm.AddressOfOp(llvm.PointerType.get(_SHARED_SPACE), f"{self.name}_shared").result
        return Pointer(self, emit("llvm.addrspacecast", vector_type(POINTER), address), dtype)


def alignment_of(dtype: DType, width: int) -> int:
    """Of a vector whose offset in its buffer is a multiple of its width."""
    return min(dtype.itemsize * width, VECTOR_BYTES)


def lane_of(value: Value, lane: int) -> Value:
    return value if value.width == 1 else value.shuffle(value, [lane])


def joined(scalars: Sequence[Value]) -> Value:
    first, width = scalars[0], len(scalars)
    vector = first.spread(width).value
    for lane, scalar in enumerate(scalars[1:], 1):
        vector = emit("llvm.insertelement", vector.type, vector, scalar.value, first.code.integer(lane).value)
    return Value(first.code, vector, first.dtype, width)


def each_lane(function: Callable[..., Value], *operands: Value) -> Value:
    lanes = range(max(operand.width for operand in operands))
    return joined([function(*(lane_of(operand, lane) for operand in operands)) for lane in lanes])


@contextlib.contextmanager
def kernel_function(
    module: ir.Operation, name: str, parameters: Sequence[Parameter]
) -> Iterator[GpuFunctionBuilder]:
    """Adds a `gpu.func` to a `gpu.module`."""
    types = parameter_types(parameters)
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        signature = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        function = gpu.GPUFuncOp(signature, sym_name=name, kernel=True, known_block_size=[THREADS, 1, 1])
    function.attributes["arg_attrs"] = parameter_attributes(parameters)
    # Left to itself, ptxas spills a few registers so as to fit more blocks on a multiprocessor.
    function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(register_type(DType.int32), 1)
    block = function.regions[0].blocks.append(*types)
    code = GpuFunctionBuilder(block, parameters, module)
    code.name = name
    with ir.InsertionPoint(block):
        yield code
        gpu.ReturnOp([])
    if code.shared_bytes:
        with ir.InsertionPoint(function):
            llvm.GlobalOp(
                ir.Type.parse(f"!llvm.array<{code.shared_bytes} x i8>"),
                f"{name}_shared",
                ir.Attribute.parse("#llvm.linkage<internal>"),
                alignment=VECTOR_BYTES,
                addr_space=_SHARED_SPACE,
            )
