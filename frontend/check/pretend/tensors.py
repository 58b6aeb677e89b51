"""The ways of making, storing and grouping tensors that no mode sees."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.parallel import comm

from devir.frontend.check.machine import Machine
from devir.frontend.check.pretend.patches import Patches
from devir.frontend.check.tracker import Record, torch_device
from devir.frontend.check.watcher import Watcher
from devir.frontend.device_rules import Operand, tensors_in
from devir.runtime.device import CPU


def install(patches: Patches) -> None:
    machine = patches.machine

    def from_numpy(original: Callable[[Any], torch.Tensor], array: Any) -> torch.Tensor:
        tensor = original(array)
        machine.tracker.set(tensor, machine.costs.from_numpy(tensor, "torch.from_numpy"))
        return tensor

    def new_shared(original: Any, storage: Any, size: int, device: Any = None) -> Any:
        """A DataLoader's worker collates into shared memory on the samples' device."""
        return original(storage, size, device="cpu")

    def from_dlpack(original: Callable[[Any], torch.Tensor], capsule: Any) -> torch.Tensor:
        """It has another storage for the same memory."""
        tensor = original(capsule)
        for storage, record in machine.tracker.storages.copy().items():
            if record.device is not CPU and 0 <= tensor.data_ptr() - storage.data_ptr() < storage.nbytes():
                machine.tracker.set(tensor, record)
        return tensor

    def set_(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        placed = [Operand("", x, machine.tracker.device(x)) for x in tensors_in((tensor, args, kwargs))]
        Watcher(machine, "Tensor.set_").check("set_", placed)
        return original(tensor, *args, **kwargs)

    patches.wrap(torch, "from_numpy", from_numpy)
    patches.wrap(torch._C, "_from_dlpack", from_dlpack)
    patches.wrap(torch.Tensor, "set_", set_)
    patches.wrap(torch.TypedStorage, "_new_shared", new_shared)
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", functools.partial(_group, machine))
    patches.replace(comm, broadcast_coalesced=_broadcast, scatter=_scatter, gather=_gather)
    patches.replace(comm, reduce_add_coalesced=_reduce_add)
    _serialization(patches)


def _serialization(patches: Patches) -> None:
    machine, storages = patches.machine, patches.machine.tracker.storages

    def location(storage: Any) -> str | None:
        record = storages.get(storage)
        return str(record.device) if record and record.device is not CPU else None

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith(("cpu", "cuda")):
            return None
        storages[storage] = Record.here(machine.device(location), "torch.load")
        return storage

    def cuda(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return restore(storage.clone(), str(machine.device("cuda" if device is None else device)))

    registry = [(0, location, restore), *torch.serialization._package_registry]
    patches.set(torch.serialization, "_package_registry", registry)
    patches.replace(torch.UntypedStorage, cuda=cuda)  # for map_location=lambda storage, _: storage.cuda()


def _group(machine: Machine, original: Any, lists: Sequence[Sequence[Any]], with_indices: bool) -> Any:
    """The optimizers' grouping of tensors by device and dtype."""
    positions = collections.defaultdict(list)
    for position, tensor in enumerate(lists[0] if lists else ()):
        positions[machine.tracker.device(tensor)].append(position)
    if positions.keys() <= {CPU}:
        return original(lists, with_indices)
    groups = {}
    for device, chosen in positions.items():
        parts = [[each[position] for position in chosen] if each else [] for each in lists]
        for (_, dtype), (grouped, indices) in original(parts, with_indices).items():
            groups[torch_device(device), dtype] = grouped, [chosen[index] for index in indices]
    return groups


# The copies that `nn.DataParallel` makes.


def _broadcast(tensors: Sequence[torch.Tensor], devices: Sequence[Any], buffer_size: int = 0) -> Any:
    return [[tensor.detach().to(device) for tensor in tensors] for device in devices]


def _scatter(
    tensor: torch.Tensor, devices: Sequence[Any], chunk_sizes: Any = None, dim: int = 0, streams: Any = None
) -> Any:
    chunks = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return tuple(chunk.to(device) for chunk, device in zip(chunks, devices, strict=False))


def _gather(tensors: Sequence[torch.Tensor], dim: int = 0, destination: Any = None) -> torch.Tensor:
    device = {None: "cuda", -1: "cpu"}.get(destination, destination)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _reduce_add(
    inputs: Sequence[Sequence[torch.Tensor]], destination: Any = None, buffer_size: int = 0
) -> Any:
    return tuple(sum(tensor.cuda(destination) for tensor in each) for each in zip(*inputs, strict=True))
