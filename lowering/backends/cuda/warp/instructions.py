"""Tensor-core products, matrix loads and asynchronous copies, each with a form for GPUs that lack it.

A word is an int32 that holds raw bits. `fragments` says which words of a matrix a lane has. All lanes of a
warp must reach `mma`, `load_matrices`, `shuffle` and `sync_warp` together.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from devir.dialect.mlir import ir, llvm
from devir.lowering.backends.cuda.function import (
    ALL_LANES,
    GLOBAL_POINTER,
    SHARED_POINTER,
    GpuFunctionBuilder,
    each_lane,
    joined,
    lanes_of,
)
from devir.lowering.codegen.function import FunctionBuilder
from devir.lowering.codegen.pointers import Pointer
from devir.lowering.codegen.value import Value, emit, register_type, vector_type
from devir.runtime.dtypes import DType

# The instruction for each dtype, and the type in which it takes words.
_MMA = {
    DType.float16: ("m16n8k16.row.col.f32.f32", "vector<2xf16>"),
    DType.bfloat16: ("m16n8k16.row.col.bf16", "i32"),
    DType.float32: ("m16n8k8.row.col.tf32", "i32"),
}
_TURING_MMA = "m16n8k8.row.col.f32.f32", "vector<2xf16>"
_SUMS = DType.float32, 4
_TF32_BITS = -(1 << 13)


def as_words(value: Value) -> Value:
    return _reinterpreted(value, DType.int32)


def from_words(words: Value, dtype: DType) -> Value:
    return _reinterpreted(words, dtype)


def mma(a: Value, b: Value, c: Value, dtype: DType) -> Value:
    """`a @ b + c`, of 4 words, 2 words and 4 float32. Float32 operands lose their low 13 bits, as tf32."""

    def define(code: GpuFunctionBuilder, a: Value, b: Value, c: Value) -> Value:
        sums, a_words, b_words = code.variable(c), lanes_of(a), lanes_of(b)
        with code.when(code.is_ampere()):
            sums.set(_tensor_core(*_MMA[dtype], a_words + b_words, c))
        with code.when(~code.is_ampere()):
            if dtype is DType.float16:
                for half in range(2):
                    words = [*a_words[2 * half : 2 * half + 2], b_words[half]]
                    sums.set(_tensor_core(*_TURING_MMA, words, sums.get()))
            else:
                product = functools.partial(_by_shuffles, dtype)
                sums.set(code.subroutine(f"multiply_{dtype}", product, a, b, c, returns=_SUMS, inline=False))
        return sums.get()

    return _gpu(c.code).subroutine(f"mma_{dtype}", define, a, b, c, returns=_SUMS)


def _tensor_core(instruction: str, word_type: str, words: Sequence[Value], c: Value) -> Value:
    operands = [emit("llvm.bitcast", vector_type(word_type), word.value) for word in words]
    operands += [each.value for each in lanes_of(c)]
    return _registers(_gpu(c.code), f"mma.{instruction}", operands, *_SUMS)


def _by_shuffles(dtype: DType, code: GpuFunctionBuilder, a: Value, b: Value, c: Value) -> Value:
    """The product without tensor cores. A lane fetches its two rows and two columns, from four lanes each."""

    def numbers(word: Value) -> Value:
        return from_words(word & _TF32_BITS if dtype is DType.float32 else word, dtype).cast(DType.float32)

    lane, sums = code.thread().cast(DType.int32) & 31, code.variable(c)
    with code.loop(0, 4) as step:
        member, totals = step.cast(DType.int32), lanes_of(sums.get())
        rows = lanes_of(shuffle(a, (lane & -4) + member))
        columns = [lanes_of(shuffle(b, (lane & 3) * 8 + 4 * column + member)) for column in range(2)]
        for register in range(4):
            for half in range(2):
                row, column = numbers(rows[2 * half + register // 2]), numbers(columns[register % 2][half])
                for x, y in zip(lanes_of(row), lanes_of(column), strict=True):
                    totals[register] = x.fma(y, totals[register])
        sums.set(joined(totals))
    return sums.get()


def load_matrices(row: Pointer, count: int, transposed: bool = False) -> Value:
    """A word of each of 1, 2 or 4 matrices in shared memory, which are 8 rows of 16 bytes.

    Lane 8 i + r gives the address of row r of matrix i, and lanes beyond the last matrix give any row's. Lane
    l gets word l % 4 of row l // 4, after the 16-bit elements are transposed if that is asked for.
    """
    name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.b16.p3"
    return _registers(_gpu(row.code), name, [_in_space(row, SHARED_POINTER)], DType.int32, count)


def copy_async(target: Pointer, source: Pointer, nbytes: int = 16, valid: Value | None = None) -> None:
    """Starts a copy of 4, 8 or 16 aligned bytes to shared memory, which `wait_copies` completes.

    `valid` is whether to read the source, or how many of its bytes. Zeros take the place of the others.
    """

    def define(code: GpuFunctionBuilder, target: Pointer, source: Pointer, size: Value) -> None:
        with code.when(code.is_ampere()):
            name = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global.{nbytes}.s"
            code.intrinsic(
                name, None, _in_space(target, SHARED_POINTER), _in_space(source, GLOBAL_POINTER), size.value
            )
        with code.when(~code.is_ampere()):
            words = source.to(DType.int32).load(nbytes // 4, size.eq(nbytes), nbytes)
            target.to(DType.int32).store(words, alignment=nbytes)
            with code.when((size % nbytes).ne(0)), code.loop(0, size.cast(DType.int64)) as byte:
                target.to(DType.uint8)[byte] = source.to(DType.uint8)[byte]

    code = _gpu(target.code)
    size = code.constant(nbytes, DType.int32)
    if valid is not None:
        size = valid.where(size, 0) if valid.dtype is DType.bool else valid.cast(DType.int32)
    code.subroutine(f"copy_{nbytes}", define, target, source, size)


def commit_copies(code: GpuFunctionBuilder) -> None:
    """Makes a group of the copies that this thread has started since the last one."""

    def define(code: GpuFunctionBuilder) -> None:
        with code.when(code.is_ampere()):
            code.intrinsic("cp.async.commit.group", None)

    code.subroutine("commit_copies", define)


def wait_copies(code: GpuFunctionBuilder, pending: int) -> None:
    """Completes all but this thread's latest `pending` groups. Other threads also need a barrier."""

    def define(code: GpuFunctionBuilder) -> None:
        with code.when(code.is_ampere()):
            code.intrinsic("cp.async.wait.group", None, code.constant(pending, DType.int32).value)

    code.subroutine(f"wait_copies_{pending}", define)


def sync_warp(code: GpuFunctionBuilder) -> None:
    """A barrier for the lanes of one warp."""
    code.intrinsic("bar.warp.sync", None, code.constant(ALL_LANES, DType.int32).value)


def shuffle(value: Value, lane: Value) -> Value:
    """That lane's `value`."""
    return _gpu(value.code).shuffle("idx", value, lane.cast(DType.int32))


def pack(values: Value, dtype: DType) -> Value:
    """Each two float32, rounded to a 16-bit float, as a word."""
    return as_words(_gpu(values.code).to_bfloat16(values) if dtype is DType.bfloat16 else values.cast(dtype))


def exp2(value: Value) -> Value:
    """Of float32, in one instruction: within 2 ulp, and 0 in place of a subnormal."""
    return _of_floats("ex2.approx.ftz.f32", value)


def fma_towards_zero(a: Value, b: float, c: Value) -> Value:
    """`a * b + c`, of float32. A finite result therefore never overflows."""
    return _of_floats("fma.rz.f", a, a.like(b), c)


def _of_floats(intrinsic: str, *operands: Value) -> Value:
    def call(*scalars: Value) -> Value:
        code, values = _gpu(scalars[0].code), [each.value for each in scalars]
        return Value(code, code.intrinsic(intrinsic, values[0].type, *values), DType.float32)

    return each_lane(call, *operands)


def maximum(a: Value, b: Value) -> Value:
    """Of floats, in one instruction. It ignores a NaN."""
    a, b = a.matched(b)
    larger = llvm.call_intrinsic(a.value.type, "llvm.maxnum", [a.value, b.value], [], [])
    return Value(a.code, larger, a.dtype, a.width)


def _gpu(code: FunctionBuilder) -> GpuFunctionBuilder:
    assert isinstance(code, GpuFunctionBuilder)
    return code


def _reinterpreted(value: Value, dtype: DType) -> Value:
    width = value.width * value.dtype.itemsize // dtype.itemsize
    return Value(value.code, emit("llvm.bitcast", register_type(dtype, width), value.value), dtype, width)


def _in_space(pointer: Pointer, space: str) -> ir.Value:
    return emit("llvm.addrspacecast", vector_type(space), pointer.value)


def _registers(
    code: GpuFunctionBuilder, intrinsic: str, operands: Sequence[ir.Value], dtype: DType, count: int
) -> Value:
    """The results of an instruction of the whole warp, which gives a struct if it has several."""
    scalar = register_type(dtype)
    result_type = scalar if count == 1 else llvm.StructType.get_literal([scalar] * count)
    result = code.intrinsic(intrinsic, result_type, *operands)
    # LLVM does not know this of `mma`, and could copy it into branches that only some lanes take.
    result.owner.attributes["convergent"] = ir.UnitAttr.get()
    if count == 1:
        return Value(code, result, dtype)
    return joined([Value(code, llvm.extractvalue(scalar, result, [at]), dtype) for at in range(count)])
