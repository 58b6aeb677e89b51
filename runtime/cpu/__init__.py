"""Runs programs on the CPU."""
