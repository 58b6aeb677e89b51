"""`devir.compile` and `devir.to_ir`."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from devir.dialect.mlir import ir
from devir.dialect.module import Module
from devir.dialect.parse import reader
from devir.dialect.registration import COMPILER_LOCK
from devir.ext.plugins import load_entry_points
from devir.files.kinds import kind_of
from devir.lowering.backends.cpu.target import named_target, set_target
from devir.lowering.backends.cuda.target import named_architecture, set_architecture
from devir.lowering.budget_search import Search
from devir.lowering.framework.manager import run_passes
from devir.lowering.framework.options import user_passes
from devir.lowering.framework.passes import Pass
from devir.lowering.passes.precision.quantize import Quantize
from devir.lowering.pipeline import before_placement, has_host_functions, pipeline
from devir.lowering.placement.request import AUTO, parse_budgets
from devir.lowering.placement.solver.cost_model import stored_calibration
from devir.lowering.placement_phase import placement_passes
from devir.lowering.quantization.request import parse_precisions
from devir.lowering.serialize import serialize
from devir.progress import announce
from devir.runtime import interrupts
from devir.runtime.cpu.threads import thread_count
from devir.runtime.cuda import machines
from devir.runtime.device import Device, DeviceType, get_default_device_ordinal
from devir.runtime.errors import ArgumentError, DeviceError, install_hint
from devir.runtime.memory.allocator import trim_heap
from devir.runtime.program import Program
from devir.runtime.saved.format import Contents

# Of a GPU's free memory. The rest is for CUDA's code and libraries, and for the caller's tensors.
_USABLE_SHARE = 0.9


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
    gpu_target: str | None = None,
    entries: Mapping[str, Mapping[str, Any]] | None = None,
    passes: Any = None,
    quantize: str | Mapping[str, str | None] | None = None,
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
            that do not fit are uploaded during each call. With "auto", these are the GPUs to use, and
            layers may also run on the CPU; the default is then each visible GPU's free memory.
        copies: "insert" repairs a mismatch of devices with a copy, and "error" reports it.
        threads: The most CPU threads that a call uses. The default is the cores that this process may use.
        target: The CPU level to build for, such as "x86-64-v3". The default is this machine's.
        gpu_target: The oldest GPU architecture to build for, such as "sm_90". The default is to build for
            sm_80 and later, with slower code for sm_75.
        entries: The methods of `model` to compile together, each with its own examples, as in
            `{"step": dict(args=(x,))}`. They share weights and state; `program["step"]` calls one.
        passes: Passes of your own, which run first: `devir.ext.Pass` classes or instances, or pipeline text.
        quantize: "bf16", "int8" or "int4" narrows the weights of matmuls, convolutions and embedding
            tables. A dict chooses for each submodule by path, and None in it leaves one as it is.
    """
    options = {"device": device, "device_map": device_map, "memory_budget": memory_budget, "threads": threads}
    if isinstance(model, Module):
        options |= {name: value for name, value in model.options.items() if options[name] is None}
    with _compiling():
        request = _Request(copies=copies, quantize=quantize, **options)
        module = _read(model, (args, kwargs, dynamic_shapes), entries, request, (target, gpu_target), passes)
        _quantize(module, request.precisions)
        if request.budgets:
            module = Search(request.budgets, request.placement, request.is_auto, _run).lower(module)
        elif request.is_auto and (free := _free_memory()):
            module = Search(free, request.placement, True, _run).lower_within_free_memory(module)
        else:
            _run(module, pipeline(module, request.placement()))
        announce("generating machine code")
        executable = serialize(module)
        module.weights.keep_only(set())  # The program frees each as it takes it over.
        return Program(Contents(executable, module.conventions, options["threads"]))


def to_ir(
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
    gpu_target: str | None = None,
    entries: Mapping[str, Mapping[str, Any]] | None = None,
    passes: Any = None,
    quantize: str | Mapping[str, str | None] | None = None,
) -> Module:
    """The IR of `model`, with its weights, for `print` or `devir.compile`. It takes what `compile` takes.

    The module is as imported, after `passes` and `quantize`. A `device` or a `device_map` also places it, so
    that every type has a device. What the IR cannot state (`threads`, `memory_budget` and `device="auto"`)
    goes with the module to `devir.compile`.
    """
    with _compiling():
        request = _Request(device, device_map, memory_budget, copies, threads, quantize)
        module = _read(model, (args, kwargs, dynamic_shapes), entries, request, (target, gpu_target), passes)
        _quantize(module, request.precisions)
        module.options = {"memory_budget": memory_budget, "threads": threads}
        if request.is_auto:
            module.options |= {"device": device, "device_map": device_map}
        elif request.is_open or copies == "error":
            _run(module, request.placement())
        return module


class _Request:
    """The options that concern devices and precision. A bad one is refused here, before the long work."""

    def __init__(
        self, device: Any, device_map: Any, memory_budget: Any, copies: str, threads: Any, quantize: Any
    ) -> None:
        thread_count(threads)
        self.precisions = parse_precisions(quantize)
        self.budgets = dict(sorted(parse_budgets(memory_budget).items(), key=lambda item: item[0].index or 0))
        self.is_auto = isinstance(device, str) and device == AUTO
        self.is_open = device is not None or device_map is not None
        self.placement = functools.partial(
            placement_passes,
            device=device,
            device_map=device_map,
            copies=copies,
            calibration=stored_calibration(),
        )
        self.placement()


def _read(
    model: Any,
    examples: tuple[Any, Any, Any],
    entries: Any,
    request: _Request,
    targets: tuple[Any, Any],
    passes: Any,
) -> Module:
    """A module that is the compiler's to change, after the user's own passes."""
    load_entry_points()
    (target, gpu_target), first = targets, user_passes(passes)
    cpu = None if target is None else named_target(target)
    gpu = None if gpu_target is None else named_architecture(gpu_target)
    announce("reading the model")
    if (module := _read_ir(model)) is None:
        module = _import_from_pytorch(model, examples, entries, request.is_open)
    elif examples[2] is not None:
        raise ArgumentError("dynamic_shapes is for PyTorch models; in IR, write a dynamic size as ?")
    elif entries is not None:
        raise ArgumentError("entries is for PyTorch models; in IR, each public function is an entry")
    _run(module, first)
    with module.editing():
        for function in module.functions():
            if cpu is not None:
                set_target(function, cpu)
            if gpu is not None:
                set_architecture(function, gpu)
    return module


def _quantize(module: Module, precisions: Mapping[str, str]) -> None:
    if not precisions:
        return
    if has_host_functions(module):
        raise ArgumentError("quantize cannot change IR that is already lowered; give the model or earlier IR")
    _run(module, [*before_placement(), Quantize(precisions)])


def _free_memory() -> dict[Device, int]:
    """What a program may take of each visible GPU, the default one first."""
    try:
        driver = machines.machine().driver
    except DeviceError:
        if machines.is_emulating():
            raise
        return {}
    ordinals = sorted(range(driver.count), key=lambda ordinal: ordinal != get_default_device_ordinal())
    return {Device(DeviceType.CUDA, at): int(_USABLE_SHARE * driver.free_memory(at)) for at in ordinals}


def _run(module: Module, passes: Sequence[Pass]) -> None:
    run_passes(module, _announced(passes))


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    try:
        # torch.export patches PyTorch and the model while it traces, and MLIR registers our dialect globally.
        with interrupts.deferred(), COMPILER_LOCK, _without_full_collections():
            yield
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        raise DeviceError(f"out of memory while compiling{detail}; use smaller constants") from None
    finally:
        trim_heap()


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Each would walk all of PyTorch's objects and find little. Together they take a tenth of a compile."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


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


def _import_from_pytorch(model: Any, examples: tuple[Any, Any, Any], entries: Any, is_open: bool) -> Module:
    if not callable(model) and not _is_path(model) and "torch" not in sys.modules:
        raise ArgumentError(
            f"cannot compile a {type(model).__name__}; give a PyTorch module, a function, "
            "an ExportedProgram, MLIR text, a module from Builder.finish, or a path"
        )
    try:
        from devir.frontend.capture.archive import read_archive
        from devir.frontend.model import import_entries, import_model
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ArgumentError(
            f"compiling a model, a function or a .pt2 file needs PyTorch; {install_hint('torch')}"
        ) from None
    model = read_archive(os.fsdecode(model)) if _is_path(model) else model
    if entries is None:
        module, convention = import_model(model, *examples, is_open)
        return replace(module, conventions={"main": convention})
    args, kwargs, dynamic_shapes = examples
    if not isinstance(args, tuple | list) or len(args) or kwargs or dynamic_shapes is not None:
        raise ArgumentError("with entries, each has its own args, kwargs and dynamic_shapes; move them there")
    module, conventions = import_entries(model, entries, is_open)
    return replace(module, conventions=conventions)
