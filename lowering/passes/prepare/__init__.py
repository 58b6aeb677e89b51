"""The passes that leave only fusions that have kernels."""
