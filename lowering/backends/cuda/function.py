"""Functions of the GPU's kernel module: threads, shuffles, barriers and shared memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from devir.dialect.mlir import gpu, ir, llvm
from devir.lowering.codegen.function import (
    Buffer,
    FunctionBuilder,
    Parameter,
    parameter_attributes,
    parameter_types,
)
from devir.lowering.codegen.pointers import POINTER, Pointer
from devir.lowering.codegen.value import Value, emit, register_type, vector_type
from devir.runtime.dtypes import DType

WARP = 32
ALL_LANES = -1
# The threads of a block, unless its kernel asks for another number.
THREADS = 256
# What sm_75 allows a block. Keeping to it lets the same launches serve every architecture.
MAX_SHARED_BYTES = 64 << 10
# The widest load or store, and the alignment of every buffer.
VECTOR_BYTES = 16

# These are exact, and the GPU has instructions for them.
_INSTRUCTIONS = {"absf": "fabs"} | {
    name: name for name in ("ceil", "copysign", "floor", "roundeven", "sqrt", "trunc")
}
_SHARED_SPACE = 3
GLOBAL_POINTER, SHARED_POINTER = "!llvm.ptr<1>", f"!llvm.ptr<{_SHARED_SPACE}>"

# Symbols of the kernel module: the dynamic shared memory, the function that gives the architecture for which
# the module is being compiled, and the start of the subroutines' names.
SHARED_ARRAY, ARCHITECTURE, SUBROUTINE = "devir_shared", "devir_architecture", "devir_subroutine_"


class GpuFunctionBuilder(FunctionBuilder):
    """Grids and blocks have one dimension."""

    threads = THREADS
    shared_bytes = 0
    # One instruction in place of six is seldom worth compiling a kernel twice, unless it is anyway.
    rounds_in_pairs = False
    _pretended: tuple[Value, Value] | None = None
    _thread: Value | None = None

    def function(self, name: str, *operands: Value) -> Value:
        dtype = operands[0].dtype
        if name in _INSTRUCTIONS:
            # The conversion to NVVM refuses the LLVM dialect's own ops for these.
            values, intrinsic = [x.value for x in operands], f"llvm.{_INSTRUCTIONS[name]}"
            value = llvm.call_intrinsic(values[0].type, intrinsic, values, [], [])
            return Value(self, value, dtype, operands[0].width)
        symbol = "__nv_" + name.replace("powf", "pow") + ("f" if dtype is DType.float32 else "")

        def call(*scalars: Value) -> Value:
            result = call_declared(self.module, symbol, register_type(dtype), [x.value for x in scalars])
            return Value(self, result, dtype)

        return each_lane(call, *operands)

    def intrinsic(self, name: str, result: ir.Type | None, *operands: ir.Value) -> ir.Value:
        return call_declared(self.module, f"llvm.nvvm.{name}", result, operands)

    def subroutine(
        self,
        name: str,
        define: Callable[..., Value | None],
        *arguments: Value | Pointer,
        returns: tuple[DType, int] | None = None,
        inline: bool = True,
    ) -> Any:
        """Calls a function that `define` writes once for the module, given a builder and the arguments.

        `returns` is the dtype and width of its result. Only subroutines may depend on the architecture, and
        a kernel that calls one is compiled for each.
        """
        symbol, values = SUBROUTINE + name, [each.value for each in arguments]
        result_type = register_type(*returns) if returns else None
        if symbol not in ir.SymbolTable(self.module):
            types = [value.type for value in values]
            function = _declare(self.module, symbol, result_type, types)
            function.linkage = ir.Attribute.parse("#llvm.linkage<internal>")
            function.convergent, function.always_inline, function.no_inline = True, inline, not inline
            kinds = [Buffer(x.dtype) if isinstance(x, Pointer) else x.dtype for x in arguments]
            code = GpuFunctionBuilder(function.body.blocks.append(*types), kinds, self.module)
            for parameter, argument in zip(code.arguments, arguments, strict=True):
                parameter.width = argument.width
            with ir.InsertionPoint(code.block):
                result = define(code, *code.arguments)
                llvm.ReturnOp(arg=result and result.value)
        self.rounds_in_pairs = True
        value = call_declared(self.module, symbol, result_type, values)
        return Value(self, value, *returns) if returns else None

    def is_ampere(self) -> Value:
        """Whether the GPU is sm_80 or later. It becomes a constant, so one side of a branch on it goes."""
        number = call_declared(self.module, ARCHITECTURE, register_type(DType.int32), [])
        return Value(self, number, DType.int32) >= 80

    def narrowed(self, value: Value, dtype: DType) -> Value:
        if dtype is DType.bfloat16 and self.rounds_in_pairs:
            return self.to_bfloat16(value)
        return super().narrowed(value, dtype)

    def to_bfloat16(self, value: Value) -> Value:
        """Rounds float32 two at a time, by an instruction that sm_75 lacks."""

        def define(code: GpuFunctionBuilder, low: Value, high: Value) -> Value:
            pair = code.variable(joined([low, high]).cast(DType.bfloat16))
            with code.when(code.is_ampere()):
                packed = code.intrinsic("ff2bf16x2.rn", vector_type("bf16", 2), high.value, low.value)
                pair.set(Value(code, emit("llvm.bitcast", vector_type("i16", 2), packed), DType.bfloat16, 2))
            return pair.get()

        rounded = []
        for first in range(0, value.width, 2):
            low, high = lane_of(value, first), lane_of(value, min(first + 1, value.width - 1))
            rounded += lanes_of(
                self.subroutine("to_bfloat16", define, low, high, returns=(DType.bfloat16, 2))
            )
        return joined(rounded[: value.width])

    def _register(self, read: Callable[..., ir.Value]) -> Value:
        value = emit("arith.index_castui", register_type(DType.int64), read(gpu.Dimension.x))
        return Value(self, value, DType.int64)

    def thread(self) -> Value:
        """Its number within its block."""
        return self._thread or self._register(gpu.thread_id)

    @contextlib.contextmanager
    def without_hoisting(self) -> Iterator[None]:
        """Keeps what depends on `thread` inside the enclosing loop, where it holds registers only briefly."""
        before, shuffled = self._thread, self.exchange(self.thread().cast(DType.int32), 0)
        self._thread = (shuffled % self.threads).cast(DType.int64)
        yield
        self._thread = before

    def block_number(self) -> Value:
        return self._pretended[0] if self._pretended else self._register(gpu.block_id)

    def block_count(self) -> Value:
        return self._pretended[1] if self._pretended else self._register(gpu.grid_dim)

    @contextlib.contextmanager
    def as_block(self, number: Value, count: Value) -> Iterator[None]:
        """Runs another kernel's code, as if this were that block of its grid."""
        before, self._pretended = self._pretended, (number, count)
        yield
        self._pretended = before

    def grid_loop(self, count: Value) -> contextlib.AbstractContextManager[Value]:
        """Shares the numbers below `count` among all threads, however many there are."""
        first = self.block_number() * self.threads + self.thread()
        return self.loop(first, count, self.block_count() * self.threads)

    def barrier(self) -> None:
        gpu.barrier()

    def exchange(self, value: Value, bits: int) -> Value:
        """The `value` of the thread whose number differs by `bits`. The whole warp must get here."""
        return self.shuffle("bfly", value, self.constant(bits, DType.int32))

    def shuffle(self, mode: str, value: Value, selector: Value) -> Value:
        """PTX's `shfl.sync`, for any dtype and width."""

        def word(x: Value) -> Value:
            members, last = (self.constant(number, DType.int32).value for number in (ALL_LANES, WARP - 1))
            moved = self.intrinsic(
                f"shfl.sync.{mode}.i32", x.value.type, members, x.value, selector.value, last
            )
            return Value(self, moved, DType.int32)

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
        assert self.shared_bytes <= MAX_SHARED_BYTES
        if SHARED_ARRAY not in ir.SymbolTable(self.module):
            with ir.InsertionPoint.at_block_begin(self.module.regions[0].blocks[0]):
                llvm.GlobalOp(
                    ir.Type.parse("!llvm.array<0 x i8>"),
                    SHARED_ARRAY,
                    ir.Attribute.parse("#llvm.linkage<external>"),
                    alignment=VECTOR_BYTES,
                    addr_space=_SHARED_SPACE,
                )
        address = llvm.AddressOfOp(vector_type(SHARED_POINTER), SHARED_ARRAY).result
        return Pointer(self, emit("llvm.addrspacecast", vector_type(POINTER), address), dtype)


def call_declared(
    module: ir.Operation, symbol: str, result: ir.Type | None, operands: Sequence[ir.Value]
) -> ir.Value:
    """Calls a function, which is declared if the module lacks it."""
    if symbol not in ir.SymbolTable(module):
        _declare(module, symbol, result, [operand.type for operand in operands])
    return llvm.call(result, operands, [], [], callee=symbol)


def _declare(
    module: ir.Operation, symbol: str, result: ir.Type | None, parameters: Sequence[ir.Type]
) -> llvm.LLVMFuncOp:
    # A `func.func` would be renamed on its way to NVVM.
    with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
        signature = llvm.FunctionType.get(result or vector_type("!llvm.void"), list(parameters))
        return llvm.LLVMFuncOp(symbol, ir.TypeAttr.get(signature))


def alignment_of(dtype: DType, width: int) -> int:
    """Of a vector whose offset in its buffer is a multiple of its width."""
    return min(dtype.itemsize * width, VECTOR_BYTES)


def lane_of(value: Value, lane: int) -> Value:
    return value if value.width == 1 else value.shuffle(value, [lane])


def lanes_of(value: Value) -> list[Value]:
    return [lane_of(value, lane) for lane in range(value.width)]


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
    module: ir.Operation, name: str, parameters: Sequence[Parameter], threads: int = THREADS
) -> Iterator[GpuFunctionBuilder]:
    """Adds a `gpu.func` to a `gpu.module`."""
    types = parameter_types(parameters)
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        signature = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        function = gpu.GPUFuncOp(signature, sym_name=name, kernel=True, known_block_size=[threads, 1, 1])
    function.attributes["arg_attrs"] = parameter_attributes(parameters)
    # Left to itself, ptxas spills a few registers so as to fit more blocks on a multiprocessor.
    function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(register_type(DType.int32), 1)
    block = function.regions[0].blocks.append(*types)
    code = GpuFunctionBuilder(block, parameters, module)
    code.threads = threads
    with ir.InsertionPoint(block):
        yield code
        gpu.ReturnOp([])
