"""Runs IR by upstream's own passes and execution engine, in a context that has never heard of devir."""

import ctypes

import ml_dtypes
import numpy as np
from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager
from torch_mlir.runtime import make_nd_memref_descriptor, make_zero_d_memref_descriptor

from devir.dialect.types import from_mlir
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.passes.convert_devir_to_linalg import ConvertDevirToLinalg

DIALECTS = {"arith", "builtin", "cf", "func", "linalg", "math", "scf", "tensor"}
TO_LLVM = """builtin.module(
    func.func(llvm-request-c-wrappers),
    one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map},
    convert-linalg-to-loops, memref-expand, expand-strided-metadata, lower-affine,
    arith-expand{include-bf16}, convert-math-to-llvm, convert-math-to-libm,
    convert-scf-to-cf, convert-to-llvm, reconcile-unrealized-casts)"""


def converted(module):
    """The module's conversion, as upstream reads it."""
    module = module.clone()
    run_passes(module, [ConvertDevirToLinalg()], [verify_each])
    parsed, dialects = ir.Module.parse(str(module), ir.Context()), set()
    parsed.operation.walk(lambda op: dialects.add(op.name.partition(".")[0]) or ir.WalkResult.ADVANCE)
    assert dialects <= DIALECTS
    return parsed


@ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)
def _truncate_to_bfloat16(value):
    """LLVM calls this on a CPU without the instruction, and GCC 12's library lacks it."""
    return np.uint32(ml_dtypes.bfloat16(value).view(np.uint16)).view(np.float32)


def _descriptor_class(rank):
    return (
        make_nd_memref_descriptor(rank, ctypes.c_char)
        if rank
        else make_zero_d_memref_descriptor(ctypes.c_char)
    )


def _descriptor(array):
    descriptor = _descriptor_class(array.ndim)(
        array.ctypes.data, ctypes.cast(array.ctypes.data, ctypes.POINTER(ctypes.c_char))
    )
    if array.ndim:
        descriptor.shape[:] = array.shape
        descriptor.strides[:] = [int(np.prod(array.shape[dim + 1 :])) for dim in range(array.ndim)]
    return descriptor


def _array(descriptor, dtype):
    shape = tuple(getattr(descriptor, "shape", ()))
    return np.frombuffer(
        ctypes.string_at(descriptor.aligned, int(np.prod(shape)) * dtype.itemsize), dtype
    ).reshape(shape)


def upstream_program(module):
    """A function from NumPy arguments to the list of results, for a module with one function of tensors."""
    (function,) = module.functions()
    with module.editing():
        name, results = function.name.value, list(map(from_mlir, function.type.results))
    parsed = converted(module)
    with parsed.context:
        PassManager.parse(TO_LLVM).run(parsed.operation)
        engine = ExecutionEngine(parsed, opt_level=0)
    engine.raw_register_runtime("__truncsfbf2", ctypes.cast(_truncate_to_bfloat16, ctypes.c_void_p))

    class Results(ctypes.Structure):
        _fields_ = [(f"result{at}", _descriptor_class(result.rank)) for at, result in enumerate(results)]

    def call(*arguments):
        arrays, returned = [np.array(argument, order="C") for argument in arguments], Results()
        pointers = [ctypes.pointer(ctypes.pointer(each)) for each in (returned, *map(_descriptor, arrays))]
        engine.invoke(name, *pointers)
        assert all(
            array.tobytes() == np.asarray(given).tobytes()
            for array, given in zip(arrays, arguments, strict=True)
        )
        return [
            _array(getattr(returned, f"result{at}"), result.dtype.numpy) for at, result in enumerate(results)
        ]

    return call
