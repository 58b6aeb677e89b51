"""Devices, tensors and the executor. Imports neither MLIR nor PyTorch. Internal: use `devir` itself."""

from devir.runtime.cpu.backend import CpuBackend
from devir.runtime.cuda.backend import CudaBackend
from devir.runtime.device import register_device_type

register_device_type("cpu", 0, CpuBackend())
register_device_type("cuda", 1, CudaBackend())
