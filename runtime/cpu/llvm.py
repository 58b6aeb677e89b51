"""llvmlite, for the code that compiles. Importing it takes some 40 MB, which a saved program never spends."""

import os

from devir.runtime.errors import explaining_small_install

with explaining_small_install():
    import llvmlite.binding as binding

__all__ = ["binding"]

# A child must not inherit llvmlite's lock from a thread that it does not have.
os.register_at_fork(after_in_child=binding.ffi.lib._lock._lock._at_fork_reinit)
