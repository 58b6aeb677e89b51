"""The MLIR Python bindings. No other module imports them, so changing the wheel changes this file alone."""

from torch_mlir import ir, rewrite
from torch_mlir.dialects import arith, ext, func, gpu, llvm, scf, vector
from torch_mlir.passmanager import PassManager

__all__ = ["PassManager", "arith", "ext", "func", "gpu", "ir", "llvm", "rewrite", "scf", "vector"]
