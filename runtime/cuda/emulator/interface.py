"""What the emulated driver asks of the code that runs kernels on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from devir.runtime.cuda.driver.interface import Triple


class KernelRunner(Protocol):
    """`devir.runtime.cuda.emulator.kernels.Kernels(executable.cuda)` is one.

    An emulated device's addresses are host addresses. The driver has already checked CUDA's limits on the
    grid and the block, and that each buffer is aligned and lies within live memory of the launch's device.
    """

    def launch(
        self,
        kernel: str,
        grid: Triple,
        block: Triple,
        parameters: Sequence[int],
        buffers: Sequence[tuple[int, int]],
    ) -> None:
        """Run every thread to its end. `parameters` are 64-bit words, and the fault word's address is first.

        `buffers` are the address and size in bytes of the leading parameters: the fault word, the result,
        then the inputs. Raises ExecutionError for an access outside them, or anything else a GPU forbids.
        """
