"""Decides which ops share a kernel, and describes what such a fusion reads."""
