"""Converts a function to upstream dialects: linalg, tensor, arith, math, scf, and cf for its checks."""
