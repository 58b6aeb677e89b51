"""The GPU architectures that code is compiled for. 80 stands for sm_80, whose PTX runs on later ones too."""

from __future__ import annotations

from devir.dialect.mlir import func, ir
from devir.dialect.ops.linear import ALLOWS_TF32
from devir.runtime.errors import ArgumentError

# The function attribute that names a target other than the default.
ATTRIBUTE = "devir.gpu"
# From the oldest that CUDA 13 supports.
TARGETS = {f"sm_{number}": number for number in (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)}
# Tensor-core kernels are made for sm_80, and have a slower form for sm_75.
DEFAULT = (75, 80)


def named_architecture(name: str) -> int:
    if not isinstance(name, str) or name not in TARGETS:
        raise ArgumentError(f"unknown GPU target {name!r}; use one of {', '.join(TARGETS)}")
    return TARGETS[name]


def architectures_of(function: func.FuncOp) -> tuple[int, ...]:
    stated = function.attributes.get(ATTRIBUTE)
    return DEFAULT if stated is None else (named_architecture(str(stated).strip('"')),)


def set_architecture(function: func.FuncOp, architecture: int) -> None:
    function.attributes[ATTRIBUTE] = ir.StringAttr.get(f"sm_{architecture}")


def allows_tf32(function: func.FuncOp) -> bool:
    return ALLOWS_TF32 in function.attributes
