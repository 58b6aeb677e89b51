"""Eager PyTorch's rules for devices: where a call's result is, and which devices its operands may mix.

The compiler's tracer and `devir.check` both run CUDA code on the CPU by these rules. Paths in the comments
are in PyTorch's repository, under aten/src/ATen.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from devir.runtime.device import CPU, Device

Tensor: Any = torch.Tensor

# What a tensor on a device says of itself. `x.device` is left to the caller.
QUESTIONS: dict[Any, Callable[[Device], Any]] = {
    Tensor.is_cuda.__get__: lambda device: not device.is_cpu,
    Tensor.is_cpu.__get__: lambda device: device.is_cpu,
    Tensor.get_device: lambda device: -1 if device.is_cpu else device.resolved().index,
    torch.get_device: lambda device: -1 if device.is_cpu else device.resolved().index,
}
MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as, Tensor.type}
# These make a tensor of their data, which starts on the host unless it is a tensor.
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# Their result is where `self` is, whatever else they are given.
FOLLOWS_SELF = {Tensor.expand_as, Tensor.view_as, Tensor.reshape_as, Tensor.new_tensor}

# The legacy tensor types, such as `torch.FloatTensor` and `torch.cuda.FloatTensor`.
LEGACY_DTYPES: dict[str, torch.dtype] = {
    f"{kind}Tensor": getattr(torch, f"{kind}Tensor").dtype
    for kind in ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors among a call's arguments or results."""
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list, dict)):
            found += tensors_in(item)
        elif type(item) is slice:
            found += tensors_in((item.start, item.stop, item.step))
    return found


def leading_device(devices: Iterable[Device]) -> Device:
    """Where an op on tensors of these devices runs: with its first operand that is on a GPU."""
    return next((device for device in devices if not device.is_cpu), CPU)


class Move(NamedTuple):
    """A call of one of `MOVES`, as `x.to(None, *args, **kwargs)` and then a change of device."""

    target: Any  # a device as the user wrote it, a tensor whose device is meant, or None to stay
    args: list[Any]
    kwargs: dict[str, Any]


def read_move(func: Any, source: Device, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Move | None:
    """The move that `func(x, *args, **kwargs)` asks of an `x` on `source`. `x.type()` asks for none."""
    args, kwargs = list(args), dict(kwargs)
    if func is Tensor.cpu:
        return Move("cpu", [], kwargs)
    if func is Tensor.cuda:
        target = args[0] if args else kwargs.get("device")
        kwargs.pop("device", None)
        return Move("cuda" if target is None else target, [], kwargs)
    if func is Tensor.type:
        kind = args[0] if args else kwargs.get("dtype")
        return None if kind is None else _legacy_move(kind, source)
    if args and not isinstance(args[0], torch.dtype):
        target = args.pop(0)
    else:
        target = next((kwargs.pop(key) for key in ("device", "other", "tensor") if key in kwargs), None)
    return Move(target, [target.dtype, *args] if isinstance(target, torch.Tensor) else args, kwargs)


def _legacy_move(kind: Any, source: Device) -> Move | None:
    if isinstance(kind, torch.dtype):
        return Move(None, [kind], {})
    if kind is torch.Tensor:
        return Move("cpu", [torch.get_default_dtype()], {})
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    module, _, name = name.rpartition(".")
    if module not in ("torch", "torch.cuda") or name not in LEGACY_DTYPES:
        return None
    target = "cpu" if module == "torch" else "cuda" if source.is_cpu else None
    return Move(target, [LEGACY_DTYPES[name]], {})


# These functions are made of other ops, but first apply a rule of their own. They go by name.

# The position and name of an argument that must be on the host (native/PackedSequence.cpp, TensorShape.cpp).
HOST_ARGUMENTS = {
    "_pack_padded_sequence": (1, "lengths"),
    "_pad_packed_sequence": (1, "batch_sizes"),
    "tensor_split": (1, "tensor_indices_or_sections"),
}
# The position of a result that is on the host.
HOST_RESULTS = {"_pack_padded_sequence": 1, "_pad_packed_sequence": 1, "_shape_as_tensor": 0}
# These move their other operands to the first one's device, or read them on the host (native/LossCTC.cpp).
MOVES_OPERANDS = {"ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence"}
# These refuse even a rank-0 tensor on the host (native/TensorShape.cpp, Sorting.cpp).
ONE_DEVICE = {"meshgrid", "quantile", "nanquantile"}
HOST_ONLY = {"numpy", "__array__", "apply_", "map_", "map2_", "pin_memory"}


# The rest is about the ATen ops that have kernels. Unless native_functions.yaml says `device_check: NoCheck`,
# an op's generated CUDA wrapper wants all of its tensors on one device. Most of the others use
# TensorIterator, which may accept one rank-0 input from the host: a "CPU scalar" (TensorIterator.cpp).


class Operand(NamedTuple):
    name: str  # in the op's schema
    tensor: torch.Tensor
    device: Device
    is_written: bool = False


# Pointwise ops accept a CPU scalar, except for these.
NO_CPU_SCALAR = {
    *("clamp", "clamp_max", "clamp_min", "equal", "gcd", "igamma", "igammac", "lcm"),
    *("logaddexp", "logaddexp2", "nextafter", "addcdiv", "masked_fill"),
}
# These accept one without being tagged as pointwise.
CPU_SCALAR = {"floor_divide", "rsub", "smooth_l1_loss", "allclose", "dist", "__irshift__"}
# These accept one as this operand only (native/cuda/PointwiseOpsKernel.cu, Lerp.cu).
_CPU_SCALAR_ONLY_AS = {"addcmul": "tensor2", "lerp": "weight"}
# These accept any number (native/TensorCompare.cpp, Loss.cpp).
_MANY_CPU_SCALARS = {"where", "binary_cross_entropy_with_logits"}
# These copy between devices, or read only the shape or the one number of their other tensors.
_ANY_DEVICES = {
    *("copy", "fill", "bernoulli", "linspace", "logspace", "randint_like", "resize_as", "set"),
    *("as_strided_scatter", "diagonal_scatter", "select_scatter", "slice_scatter"),
    *("_nested_view_from_jagged", "_nested_view_from_buffer", "_nested_from_padded"),
    *("is_same_size", "is_set_to", "_has_same_storage_numel", "_new_zeros_with_same_feature_meta"),
}
_INDEX_READS = {"index", "_unsafe_index"}
_INDEX_WRITES = {"index_put", "_index_put_impl", "_unsafe_index_put"}
_MASKS = (torch.bool, torch.uint8)


def family(name: str) -> str:
    """`add` for `add_` and `_foreach_add_`, which share its rule."""
    return re.sub(r"^_foreach_|(?<!_)_$", "", name)


def find_conflict(name: str, operands: Sequence[Operand]) -> tuple[Operand, Operand] | None:
    """Two operands that the op of this family refuses together, of which the second is on a GPU."""
    if name in _ANY_DEVICES:
        return None
    if name in _INDEX_READS:  # Indices may be on the host (native/TensorAdvancedIndexing.cpp).
        operands = [each for each in operands if each.name != "indices" or not each.device.is_cpu]
    elif name in _INDEX_WRITES:  # Here they are moved from anywhere, and so is a rank-0 value.
        is_moved = _is_masked_fill(operands)
        operands = [
            each
            for each in operands
            if each.name == "self" or (each.name == "values" and each.tensor.dim() and not is_moved)
        ]
    else:
        operands = [each for each in operands if not _is_read_on_host(name, each)]
    anchor = next((each for each in operands if not each.device.is_cpu), None)
    if anchor is None:
        return None
    allowed = len(operands) if name in _MANY_CPU_SCALARS else int(_accepts_cpu_scalar(name))
    for each in operands:
        if each.device == anchor.device:
            continue
        is_scalar = each.tensor.dim() == 0 and not each.is_written and (each.device.is_cpu or name == "where")
        if not (allowed and is_scalar and _CPU_SCALAR_ONLY_AS.get(name, each.name) == each.name):
            return each, anchor
        allowed -= 1
    return None


def waits_for_gpu(op: Any, name: str, operands: Sequence[Operand], kwargs: Mapping[str, Any]) -> bool:
    """Whether the host needs values from a GPU before this op can return."""
    on_gpu = [each for each in operands if not each.device.is_cpu]
    if name in _INDEX_READS or name in _INDEX_WRITES:  # A mask becomes indices through `nonzero`.
        has_mask = any(each.name == "indices" and each.tensor.dtype in _MASKS for each in on_gpu)
        return has_mask and not (name in _INDEX_WRITES and _is_masked_fill(operands))
    if name in ("masked_fill", "index_fill"):
        return any(each.name == "value" for each in on_gpu)
    reads_values = torch.Tag.data_dependent_output in op.tags or name == "_linalg_check_errors"
    is_sized_by_values = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return bool(on_gpu) and (reads_values or is_sized_by_values)


@functools.cache
def _accepts_cpu_scalar(name: str) -> bool:
    if name in NO_CPU_SCALAR or not hasattr(torch.ops.aten, name):
        return False
    packet = getattr(torch.ops.aten, name)
    return name in CPU_SCALAR or any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet)


def _is_read_on_host(name: str, operand: Operand) -> bool:
    if name == "index_fill":
        return operand.name == "value"
    if name == "masked_fill":
        return operand.name == "value" and operand.device.is_cpu
    return operand.name in ("scalars", "lr") and operand.device.is_cpu  # of the optimizers' ops


def _is_masked_fill(operands: Sequence[Operand]) -> bool:
    """Whether `x[mask] = value` runs as `masked_fill_` (native/TensorAdvancedIndexingUtils.h)."""
    indices = [each for each in operands if each.name == "indices"]
    return (
        operands[0].name == "self"
        and len(indices) == 1
        and indices[0].tensor.dtype in _MASKS
        and indices[0].device == operands[0].device
        and all(each.tensor.numel() == 1 and each.device.is_cpu for each in operands if each.name == "values")
    )
