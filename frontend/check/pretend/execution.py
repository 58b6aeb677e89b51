"""Code that runs out of the mode's sight: in other threads and processes, or compiled."""

from __future__ import annotations

import functools
import multiprocessing.process
import os
import sys
import threading
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from devir.frontend.check.pretend.patches import Patches
from devir.frontend.torch_internals import function_modes


def install(patches: Patches, mode: TorchFunctionMode) -> None:
    machine = patches.machine

    def run_thread(original: Any, thread: threading.Thread) -> None:
        with mode:
            original(thread)

    def fork(original: Any) -> int:
        process = original()
        if process == 0:
            machine.is_bad_fork = machine.is_initialized
        return process

    def start_process(original: Any, process: Any) -> None:
        if (process._start_method or multiprocessing.get_start_method()) != "fork":
            machine.log.not_imitated("a process that is not forked has no GPUs, and is not checked")
        original(process)

    def init_process_group(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        if backend != "gloo":
            machine.log.not_imitated(
                "Gloo stands in for NCCL, and the devices of collectives are not checked"
            )
        return original("gloo", *args, **{**kwargs, "device_id": None})

    def compile_eagerly(original: Any, *args: Any, **kwargs: Any) -> Any:
        machine.log.not_imitated("torch.compile is skipped, and the code is checked as eager runs it")
        return original(*args, backend="eager")

    def trace_unchecked(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A tracer that saw a GPU would make fake CUDA tensors, on which a CPU-only PyTorch aborts."""
        machine.log.not_imitated(f"{name} traces on the CPU, and the code that it traces is not checked")
        with mock.patch.object(machine, "is_running", False):
            return original(*args, **kwargs)

    def load_script(original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if map_location is None or machine.device(map_location).is_cpu:
            return original(f, map_location, *args, **kwargs)
        return original(f, "cpu", *args, **kwargs).to(map_location)

    def run_script(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        """TorchScript is one call to the mode, which follows the ops inside it."""

        def script(*args: Any, **kwargs: Any) -> Any:
            return original(function, *args, **kwargs)

        if mode not in function_modes():
            return script(*args, **kwargs)
        script.__module__, script.__name__ = "TorchScript", function.name
        return handle_torch_function(script, (), *args, **kwargs)

    patches.wrap(threading.Thread, "_bootstrap_inner", run_thread)
    patches.wrap(os, "fork", fork)
    patches.wrap(multiprocessing.process.BaseProcess, "start", start_process)
    patches.wrap(torch.distributed, "init_process_group", init_process_group)
    patches.wrap(torch, "compile", compile_eagerly)
    patches.enter_context(torch.compiler.set_stance("force_eager"))
    for module, name in ((torch.export, "export"), (torch.jit, "trace"), (torch.jit, "trace_module")):
        patches.wrap(module, name, functools.partial(trace_unchecked, f"{module.__name__}.{name}"))
    patches.wrap(torch.jit, "load", load_script)
    for kind in (torch.ScriptFunction, torch.ScriptMethod):
        patches.wrap(kind, "__call__", run_script)
    # With a GPU, transformers would download CUDA kernels in place of its PyTorch code.
    patches.callback(_set_variable, "USE_HUB_KERNELS", os.environ.get("USE_HUB_KERNELS"))
    _set_variable("USE_HUB_KERNELS", "NO")
    _forget_availability()
    patches.callback(_forget_availability)


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value


def _forget_availability() -> None:
    """These modules remember whether there is a GPU."""
    for name in ("transformers.utils.import_utils", "accelerate.utils.imports", "torch._utils"):
        for value in list(vars(sys.modules[name]).values()) if name in sys.modules else ():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
    torch.get_device_module.cache_clear()
