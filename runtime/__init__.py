"""Devices, tensors and the executor. Imports neither MLIR nor PyTorch. Internal: use `devir` itself."""
