"""Keeps a program within `memory_budget` on each GPU."""
