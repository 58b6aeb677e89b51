"""Keeps whole compiled graphs on disk. Finding one there imports neither MLIR nor LLVM."""
