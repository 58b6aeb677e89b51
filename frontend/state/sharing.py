"""Each tensor of a program's state has memory of its own. This sees to it that the model cannot tell."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from devir.dialect.diagnostics import Position
from devir.frontend.origins import refusal
from devir.frontend.state.changes import Assignment
from devir.frontend.state.snapshot import Snapshot
from devir.frontend.torch_internals import FakeTensor, is_traceable_wrapper_subclass
from devir.frontend.tracing.tracer import Tracer
from devir.runtime.memory.overlap import Place


class Separation(NamedTuple):
    assignment: Assignment
    copy: torch.Tensor


def identity(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are the same elements, such as tied weights."""
    # A subclass that wraps other tensors has no address.
    is_addressless = lacks_data(tensor) or is_traceable_wrapper_subclass(tensor)
    if is_addressless or tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def lacks_data(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b or not (is_dense_data(a) and is_dense_data(b) and a.numel() and b.numel()):
        return a is b
    return _meet(_place(a), _place(b))


def overlaps_array(tensor: torch.Tensor, array: np.ndarray) -> bool:
    place = Place(array.ctypes.data, array.shape, array.strides, array.itemsize)
    return is_dense_data(tensor) and bool(tensor.numel() and array.size) and _meet(_place(tensor), place)


def _meet(first: Place, second: Place) -> bool:
    (start, end), (other_start, other_end) = first.bounds(), second.bounds()
    return start < other_end and other_start < end and first.meets(second)


def is_dense_data(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
    return is_plain and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def _place(tensor: torch.Tensor) -> Place:
    size = tensor.element_size()
    return Place(tensor.data_ptr(), tensor.shape, [stride * size for stride in tensor.stride()], size)


def separate(model: Snapshot, assignments: Collection[Assignment], tracer: Tracer) -> list[Separation]:
    """An assignment leaves alone all else that holds the old tensor, which a write to it would not.

    So the slots of each such assignment get a copy.
    """
    tensors, made = model.tensors(), []
    for each in assignments:
        others = {path: tensor for path, tensor in tensors.items() if path not in each.paths}
        if any(other.has_new_data for other in assignments if other.old is each.old):
            for path in (path for path, tensor in others.items() if tensor is each.old):
                raise refusal(
                    f"'{each.paths[0]}' and '{path}' start as one tensor, and the model assigns both to its "
                    ".data and to one of them; start one as a clone",
                    each.position,
                )
        is_shared = _place(each.old).repeats() or any(overlap(each.old, other) for other in others.values())
        if is_shared and all(tensors[path] is each.old for path in each.paths):
            copy = each.old.detach().clone()
            copy = torch.nn.Parameter(copy, False) if isinstance(each.old, torch.nn.Parameter) else copy
            vars(copy).update(vars(each.old))
            tracer.place(copy, tracer.device_of(each.old))
            for path in each.paths:
                model.assign(path, copy)
                tensors[path] = copy
            made.append(Separation(each, copy))
    return made


def check_separations(separations: Iterable[Separation], written_in_place: Collection[torch.Tensor]) -> None:
    for each, copy in separations:
        if any(overlap(tensor, copy) or overlap(tensor, each.old) for tensor in written_in_place):
            raise refusal(
                f"'{each.paths[0]}' shares memory that the model writes to, until the model assigns to it; "
                "start it as a clone",
                each.position,
            )


def check_written(
    name: str, tensor: torch.Tensor, others: Mapping[str, torch.Tensor], position: Position | None
) -> None:
    """`others` are the rest of the tensors that the model reads."""
    if is_dense_data(tensor) and tensor.numel() and _place(tensor).repeats():
        raise refusal(f"the elements of '{name}' overlap, and the model writes to it; clone it", position)
    for other in (other for other, value in others.items() if overlap(tensor, value)):
        raise refusal(
            f"'{name}' and '{other}' overlap in memory, and the model writes to '{name}'; clone one of them",
            position,
        )


def check_assignment(
    each: Assignment, written_in_place: Collection[torch.Tensor], strides_decide: bool
) -> None:
    """`strides_decide` says whether the tensor's strides change what the model computes."""
    path, written = each.paths[0], set(map(identity, written_in_place))
    for other, tensor in each.sharers.items():
        if identity(each.old) in written or (tensor is not None and identity(tensor) in written):
            raise refusal(
                f"the model leaves '{path}' sharing memory with '{other}', and also writes to one of them in "
                "place; assign a clone",
                each.position,
            )
    if (each.repeats and identity(each.old) in written) or (each.has_other_strides and strides_decide):
        raise refusal(
            f"the model assigns a tensor with other strides to '{path}', which changes what later calls "
            "compute; use copy_ in place of the assignment",
            each.position,
        )
