import collections

import pytest

from devir.runtime.device import DeviceType
from devir.runtime.memory.allocator import CpuAllocator, register_allocator


class CountingAllocator(CpuAllocator):
    """Host memory that stands in for one CUDA device's."""

    def __init__(self):
        super().__init__()
        self.sizes = []
        self.live = 0

    def allocate(self, nbytes):
        self.sizes.append(nbytes)
        self.live += 1
        return super().allocate(nbytes)

    def free(self, address):
        super().free(address)
        self.live -= 1


@pytest.fixture
def cuda():
    """The counting allocator of each CUDA ordinal."""
    allocators = collections.defaultdict(CountingAllocator)
    previous = register_allocator(DeviceType.CUDA, lambda device: allocators[device.index])
    yield allocators
    register_allocator(DeviceType.CUDA, previous)
