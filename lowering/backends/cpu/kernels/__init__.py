"""The CPU's kernels, apart from those that are built on GEMM."""
