"""How each engine is set up and called. An engine's packages are imported only in its own process.

An engine is named as "devir" for float32, and as "devir:int8" for another precision.
"""

from __future__ import annotations

from harness.engines.base import Engine
from harness.engines.devir import Devir, SymbolicDevir
from harness.engines.llama_cpp import LlamaCpp
from harness.engines.onnxruntime import OnnxRuntime
from harness.engines.openvino import OpenVino
from harness.engines.optional import ExecuTorch, Iree
from harness.engines.pytorch import Eager, Inductor
from harness.workloads import WORKLOADS

ENGINES: dict[str, type[Engine]] = {
    "devir": Devir,
    "eager": Eager,
    "inductor": Inductor,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "llama.cpp": LlamaCpp,
    "executorch": ExecuTorch,
    "iree": Iree,
    "symbolic": SymbolicDevir,
}
# The targets are set against the fastest of these.
PEERS = ("eager", "inductor", "onnxruntime", "openvino", "llama.cpp")
OPTIONAL = ("executorch", "iree")


def split(name: str) -> tuple[str, str]:
    """The engine and its precision."""
    engine, _, precision = name.partition(":")
    return engine, precision or "float32"


def at(engine: str, precision: str) -> str:
    return engine if precision == "float32" else f"{engine}:{precision}"


def create(name: str, workload: str, threads: int) -> Engine:
    engine, precision = split(name)
    return ENGINES[engine](WORKLOADS[workload], precision, threads)
