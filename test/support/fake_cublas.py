"""Strict stand-ins for cuBLAS and cuBLASLt, which run their calls on the emulator."""

import ctypes
import functools
import itertools
import types

from devir.runtime.cuda.libraries import cublas, cublaslt
from devir.runtime.cuda.libraries.gemm import Gemm
from devir.runtime.cuda.libraries.matmul import LtMatmul
from devir.runtime.dtypes import DType
from devir.runtime.plan.routine import Span

DTYPES = {0: DType.float32, 1: DType.float64, 2: DType.float16, 14: DType.bfloat16}
# The bytes of each attribute that may be set.
ATTRIBUTES = {
    "MatmulDesc": {3: 4, 4: 4, 7: 4, 8: 8},
    "MatrixLayout": {5: 4, 6: 8},
    "MatmulPreference": {1: 8, 3: 4, 5: 4, 6: 4, 7: 4, 8: 4},
}


def span(gpus, address):
    block = gpus.emulator.memory.find(address).storage
    return Span(address, block.address + block.nbytes - address)


def as_library(prefix, signatures, functions):
    """The functions go through ctypes, with the types that devir declares."""
    failures = []

    def status(function, *args):
        try:
            function(*args)
        except Exception as error:
            failures.append(error)
            return 7
        return 0

    return types.SimpleNamespace(
        **{f"{prefix}GetStatusString": lambda status: repr(failures[-1]).encode()},
        **{
            name: ctypes.CFUNCTYPE(ctypes.c_int, *signatures[name])(functools.partial(status, function))
            for name, function in functions.items()
        },
    )


def fake_cublas(gpus):
    def create(out):
        ctypes.c_int64.from_address(out).value = gpus.add("blas", {"ordinal": gpus.ordinal(), "stream": 0})

    def gemm(handle, transa, transb, m, n, k, alpha, *rest):
        a, b, beta, c, (batch, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        state, scalar = gpus.get("blas", handle), {68: ctypes.c_float, 70: ctypes.c_double}[compute]
        assert state["workspace"] and algorithm == -1 and scalar.from_address(alpha).value == 1
        assert (compute == 70) == (a[1] == 1)
        assert a[1] == b[1] and scalar.from_address(beta).value == 0
        spans, layouts = (span(gpus, each[0]) for each in (c, a, b)), (0, *a[2:], 0, *b[2:], 0, *c[2:])
        dtypes = DTYPES[a[1]], DTYPES[c[1]]
        routine = Gemm(*spans, m, n, k, batch, *layouts, *dtypes, transa == 1, transb == 1)
        gpus.emulator.call(routine, state["ordinal"], state["stream"])

    functions = {
        "cublasCreate_v2": create,
        "cublasDestroy_v2": lambda handle: (gpus.finish_device(), gpus.remove("blas", handle)),
        "cublasSetMathMode": lambda handle, mode: gpus.get("blas", handle).update(mode=mode),
        "cublasSetStream_v2": lambda handle, to: gpus.get("blas", handle).update(
            stream=to or 0, workspace=None
        ),
        "cublasSetWorkspace_v2": lambda handle, at, size: gpus.get("blas", handle).update(workspace=at),
        "cublasGemmStridedBatchedEx": gemm,
    }

    return as_library("cublas", cublas.SIGNATURES, functions)


def fake_cublaslt(gpus):
    descriptors, numbers = {}, itertools.count(1)

    def start(out):
        assert not descriptors
        ctypes.c_int64.from_address(out).value = gpus.add("blas", {"ordinal": gpus.ordinal()})

    def create(kind, out, *arguments):
        number = ctypes.c_int64.from_address(out).value = next(numbers)
        descriptors[kind, number] = {"arguments": arguments}

    def set_attribute(kind, number, attribute, address, nbytes):
        assert ATTRIBUTES[kind][attribute] == nbytes
        descriptors[kind, number][attribute] = int.from_bytes(ctypes.string_at(address, nbytes), "little")

    def heuristic(handle, operation, a, b, c, d, preference, wanted, results, count):
        assert wanted == 1 and ("MatmulDesc", operation) in descriptors
        cublaslt.HeuristicResult.from_address(results).algo[0] = preference
        ctypes.c_int.from_address(count).value = 1

    def matmul(handle, operation, alpha, *rest):
        a, b, beta, c, d, (algorithm, workspace, nbytes, stream) = (
            rest[:2],
            rest[2:4],
            rest[4],
            rest[5:7],
            rest[7:9],
            rest[9:],
        )
        operation = descriptors["MatmulDesc", operation]
        wishes = descriptors["MatmulPreference", ctypes.c_uint64.from_address(algorithm).value]
        layouts = [descriptors["MatrixLayout", layout] for _, layout in (a, b, c, d)]
        assert workspace and wishes[1] <= nbytes and wishes[3] == 2 and layouts[2] == layouts[3]
        assert not any(each[0] % wishes[at] for at, each in enumerate((a, b, c, d), 5))
        (compute, scale), (dtype, *sides, _), (result, m, n, _) = (
            each["arguments"] for each in (operation, layouts[0], layouts[3])
        )
        k, adds = sides[1 - operation[3]], ctypes.c_float.from_address(beta).value
        assert compute in (68, 77) and scale == 0 and ctypes.c_float.from_address(alpha).value == 1
        assert layouts[1]["arguments"][:3] == ((dtype, n, k) if operation[4] else (dtype, k, n))
        assert (operation.get(7) == 4) == (8 in operation) and adds in (0, 1)
        places = (
            number for at in (0, 1, 3) for number in (0, layouts[at]["arguments"][3], layouts[at].get(6, 0))
        )
        routine = LtMatmul(
            *(span(gpus, each[0]) for each in (d, a, b)),
            *(m, n, k, layouts[3].get(5, 1), *places),
            *(DTYPES[dtype], DTYPES[result], operation[3] == 1, operation[4] == 1),
            bias=span(gpus, operation[8]) if 8 in operation else Span(0, 0),
            residual=span(gpus, c[0]) if adds else Span(0, 0),
            tf32=compute == 77,
        )
        gpus.emulator.call(routine, gpus.get("blas", handle)["ordinal"], stream or 0)

    functions = {
        "cublasLtCreate": start,
        "cublasLtDestroy": lambda handle: (gpus.finish_device(), gpus.remove("blas", handle)),
        "cublasLtMatmulAlgoGetHeuristic": heuristic,
        "cublasLtMatmul": matmul,
    }
    for kind in ATTRIBUTES:
        functions[f"cublasLt{kind}Create"] = functools.partial(create, kind)
        functions[f"cublasLt{kind}SetAttribute"] = functools.partial(set_attribute, kind)
        functions[f"cublasLt{kind}Destroy"] = lambda number, kind=kind: descriptors.pop((kind, number))
    return as_library("cublasLt", cublaslt.SIGNATURES, functions)
