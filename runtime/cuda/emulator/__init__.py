"""Emulated GPUs, which are strict so as to find bugs."""
