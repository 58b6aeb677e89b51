"""Runs a model's Python while PyTorch records it."""
