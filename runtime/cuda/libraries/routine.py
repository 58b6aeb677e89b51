"""What a routine of one of NVIDIA's libraries declares, for real GPUs and for emulated ones."""

from __future__ import annotations

from typing import Any, ClassVar

from devir.runtime.cuda.driver.interface import Driver
from devir.runtime.plan.routine import Routine


class CudaRoutine(Routine):
    """Its methods are used when it holds addresses and numbers."""

    device_type = "cuda"
    # The class of the handle that `call` is given. See `cublas.Cublas`.
    library: ClassVar[Any]

    def enqueue(self, driver: Driver, opened: Any, stream: int) -> None:
        """A routine overrides this for the cases that its library leaves undefined."""
        driver.call(self, opened, stream)

    def call(self, opened: Any, stream: int) -> None:
        """The real binding."""
        raise NotImplementedError

    def touched(self) -> list[tuple[int, int, bool]]:
        """The address and the bytes of each part of memory that it uses, and whether it writes that.

        Raises ValueError for arguments that break the library's rules.
        """
        raise NotImplementedError

    def emulate(self) -> None:
        """Compute it on the host."""
        raise NotImplementedError
