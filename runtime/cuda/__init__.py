"""Runs programs on CUDA devices, real or emulated. CuPy is imported only when a real one is used."""
