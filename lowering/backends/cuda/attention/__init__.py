"""Attention on tensor cores, with a running softmax."""
