"""What the runtime needs to know about the tensors of one array library."""

from __future__ import annotations

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from numpy.typing import NDArray

from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError, Error
from devir.runtime.interop import dlpack
from devir.runtime.interop.devir_tensor import Tensor
from devir.runtime.memory.overlap import Place
from devir.runtime.memory.storage import Recycler

# A tensor's signature is (adapter, device name, dtype, shape), in whichever types its library gives fastest.
# A scalar's is its word, which unlike its value tells -0.0 from 0.0 and equals itself for NaN.
Signature = Any
# The signature, the word for the frame, and an object that must live until the call ends.
Reading = tuple[Signature, int, object]
# Gives a new uninitialized tensor and its address.
Maker = Callable[[], tuple[Any, int]]
# Makes the GPU with this ordinal the current one for a block.
DeviceSelector = Callable[[int], AbstractContextManager[Any]]


class Allocation(NamedTuple):
    """A dense result, whose buffer takes `nbytes`."""

    dtype: DType
    shape: tuple[int, ...]
    device: Device
    nbytes: int


class Adapter(abc.ABC):
    """The message of an ArgumentError from an adapter says what came, and follows the word "got"."""

    kind: str  # its name in saved files

    @abc.abstractmethod
    def owns(self, cls: type) -> bool:
        """Whether this is a type of the library's tensors. Asking never imports the library."""

    @abc.abstractmethod
    def read(self, value: Any) -> Reading:
        """Dense, aligned memory that holds the elements: the value's own if possible. Every call runs it."""

    @abc.abstractmethod
    def place(self, value: Any) -> Place:
        """Where the value's own elements are."""

    @abc.abstractmethod
    def elements(self, value: Any) -> Tensor | NDArray[Any]:
        """The value in a form that devir can copy from, which may or may not share its memory."""

    @abc.abstractmethod
    def host_maker(self, result: Allocation, recycler: Recycler) -> Maker:
        """Makes the results on the CPU for a caller who uses this library."""

    def copy(self, value: Any) -> Any:
        return value.copy()

    def write_back(self, value: Any, dense: Any) -> None:
        """Give `value` the elements of the copy that `read` made of it."""
        value[...] = dense

    def mark_written(self, value: Any) -> None:  # noqa: B027
        """Tell the library that a program has written to the value's memory."""

    def capsule(self, value: Any) -> object:
        """A DLPack capsule that shares the value's memory."""
        return dlpack.capsule_of(value)

    def shared(self, value: Any) -> Tensor:
        """A devir tensor that shares the value's memory."""
        try:
            return Tensor(*dlpack.consume(self.capsule(value)))
        except Error:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"cannot share the memory of this {type(value).__name__}: {error}; copy it with devir.tensor"
            ) from None

    def has_gpu_tensors(self) -> bool:
        """Whether the library has GPU memory and streams of its own. Only then is `gpu_maker` used."""
        return False

    def gpu_maker(self, result: Allocation, on_device: DeviceSelector) -> Maker:
        """Results come from the library's own pool, which alone knows when its streams are done with them."""
        raise NotImplementedError

    def stream_finder(self, ordinal: int) -> Callable[[], int]:
        """Gives the stream in which the library is now working on a GPU. By default it is CUDA's, 0."""
        return lambda: 0
