"""Chooses which layers stay on a GPU, which are streamed to one, and which run on the CPU."""
