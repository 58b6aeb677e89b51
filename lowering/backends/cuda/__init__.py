"""Kernels for NVIDIA GPUs, through the `gpu` and `nvvm` dialects."""
