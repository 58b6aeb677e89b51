"""Turns a CPU program into an object file, weights and a header. Nothing here is public."""
