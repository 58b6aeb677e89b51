"""`devir.compile`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from devir.dialect.definition.registration import COMPILER_LOCK
from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.parse import reader
from devir.files.kinds import kind_of
from devir.lowering.backends.cpu.target import named_target, set_target
from devir.lowering.budget.request import parse_budgets
from devir.lowering.budget.search import Search
from devir.lowering.framework.manager import run_passes
from devir.lowering.framework.passes import Pass
from devir.lowering.host.serialize import export
from devir.lowering.pipeline import pipeline
from devir.lowering.placement.phase import placement_passes
from devir.lowering.placement.request import AUTO
from devir.lowering.placement.solver.cost_model import stored_calibration
from devir.progress import announce
from devir.runtime import interrupts
from devir.runtime.call.convention import CallingConvention
from devir.runtime.cpu.threads import thread_count
from devir.runtime.cuda import machines
from devir.runtime.device import CPU, Device, DeviceType, get_default_device_ordinal
from devir.runtime.errors import ArgumentError, DeviceError, install_hint
from devir.runtime.program import Program


def compile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    device: Any = None,
    device_map: Mapping[str, Any] | None = None,
    memory_budget: Mapping[Any, int | str] | None = None,
    copies: str = "insert",
    threads: int | None = None,
    *,
    target: str | None = None,
) -> Program:
    """Compile `model` into a program, which is called as the model would be.

    Args:
        model: An `nn.Module`, a function of tensors, an `ExportedProgram`, MLIR text, a module from
            `Builder.finish`, or the path of a `.mlir`, `.mlirbc` or `.pt2` file.
        args, kwargs: Example inputs. IR and an `ExportedProgram` need none.
        dynamic_shapes: The sizes that may vary, as `torch.export` takes them.
        device: Where to compute, or "auto". Inputs and outputs stay where the examples are.
        device_map: Devices for submodules, by path.
        memory_budget: The most that the program may hold on each GPU, as in `{"cuda:0": "2GiB"}`. Weights
            that do not fit are uploaded during each call. With "auto", these are the GPUs to use.
        copies: "insert" repairs a mismatch of devices with a copy, and "error" reports it.
        threads: The most CPU threads that a call uses. The default is the cores that this process may use.
        target: The CPU level to build for, such as "x86-64-v3". The default is this machine's.
    """
    # torch.export patches PyTorch and the model while it traces, and MLIR registers our dialect globally.
    with interrupts.deferred(), COMPILER_LOCK, _minding_memory():
        thread_count(threads)  # A bad value is refused before the long work.
        budgets, is_auto = parse_budgets(memory_budget), isinstance(device, str) and device == AUTO
        request = {"device": device, "device_map": device_map, "copies": copies}
        placement = functools.partial(placement_passes, **request, calibration=stored_calibration())
        passes = placement(devices=_candidates() if is_auto and not budgets else None)
        cpu = None if target is None else named_target(target)
        announce("reading the model")
        module, convention = _read_ir(model), None
        if module is None:
            is_open = device is not None or device_map is not None
            module, convention = _import_from_pytorch(model, args, kwargs, dynamic_shapes, is_open)
        elif dynamic_shapes is not None:
            raise ArgumentError("dynamic_shapes is for PyTorch models; in IR, write a dynamic size as ?")
        with module.editing():
            if cpu is not None:
                set_target(module.entry(), cpu)
        if budgets:
            module = Search(budgets, placement, is_auto, _run).lower(module)
        else:
            _run(module, pipeline(module, passes))
        announce("generating machine code")
        return Program(export(module), convention, threads)


def _candidates() -> list[Device] | None:
    """The visible GPUs, the default one first, and the CPU. None leaves it to what the program names."""
    try:
        count = machines.machine().driver.count
    except DeviceError:
        if machines.is_emulating():
            raise
        return None
    ordinals = sorted(range(count), key=lambda ordinal: ordinal != get_default_device_ordinal())
    return [*(Device(DeviceType.CUDA, ordinal) for ordinal in ordinals), CPU]


def _run(module: Module, passes: Sequence[Pass]) -> None:
    run_passes(module, _announced(passes))


@contextlib.contextmanager
def _minding_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        raise DeviceError(f"out of memory while compiling{detail}; use smaller constants") from None
    finally:
        # The compiler's garbage lies scattered through the heap, where glibc would keep it.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


def _announced(passes: Sequence[Pass]) -> Iterator[Pass]:
    for number, step in enumerate(passes, 1):
        announce(f"pass {number} of {len(passes)}, {step.name}")
        yield step


def _read_ir(model: Any) -> Module | None:
    """A module that is the compiler's to change, or None if `model` is not IR."""
    if isinstance(model, Module):
        return model.clone()
    if isinstance(model, ir.Module):
        return Module(model).clone()
    if _is_path(model):
        kind = kind_of(model)
        if kind == "saved":
            raise ArgumentError(f"'{model}' is already compiled; open it with devir.load")
        return reader.read_file(model) if kind == "ir" else None
    return reader.parse(model) if isinstance(model, str | bytes) else None


def _is_path(model: Any) -> bool:
    if not isinstance(model, str):
        return isinstance(model, os.PathLike)
    # IR that has a function to run has a brace.
    return "\n" not in model and ("{" not in model or os.path.isfile(model))


def _import_from_pytorch(model: Any, *request: Any) -> tuple[Module, CallingConvention]:
    if not callable(model) and not _is_path(model) and "torch" not in sys.modules:
        raise ArgumentError(
            f"cannot compile a {type(model).__name__}; give a PyTorch module, a function, "
            "an ExportedProgram, MLIR text, a module from Builder.finish, or a path"
        )
    try:
        from devir.frontend.capture.archive import read_archive
        from devir.frontend.model import import_model
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ArgumentError(
            f"compiling a model, a function or a .pt2 file needs PyTorch; {install_hint('torch')}"
        ) from None
    return import_model(read_archive(os.fsdecode(model)) if _is_path(model) else model, *request)
