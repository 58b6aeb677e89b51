import collections

import pytest

from devir.runtime.device import DeviceType
from devir.runtime.memory.allocator import CpuAllocator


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
def cuda(monkeypatch):
    """The counting allocator of each CUDA ordinal."""
    allocators = collections.defaultdict(CountingAllocator)
    monkeypatch.setattr(DeviceType.CUDA.backend, "allocator", lambda device: allocators[device.index])
    return allocators
