"""Passes and code generation. Internal, apart from the pass flags that the docs mark as stable."""
