"""Turns writes to tensors that share memory into pure ops."""
