"""The GPU's kernels."""
