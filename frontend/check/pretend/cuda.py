"""`torch.cuda` and `torch.accelerator`, as they would be with GPUs."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from devir.frontend.check import stack
from devir.frontend.check.machine import Machine
from devir.frontend.check.pretend.patches import Patches
from devir.frontend.check.tracker import Record
from devir.frontend.device_rules import LEGACY_DTYPES
from devir.runtime.device import CPU, Device
from devir.runtime.errors import DeviceError

_PROPERTIES = SimpleNamespace(
    name="devir pretend GPU",
    major=8,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    clock_rate=1_400_000,
    memory_clock_rate=1_500_000,
    memory_bus_width=5120,
    L2_cache_size=40 << 20,
    regs_per_multiprocessor=1 << 16,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=160 << 10,
    shared_memory_per_multiprocessor=160 << 10,
    gcnArchName="",
    uuid="",
    is_integrated=0,
    is_multi_gpu_board=0,
)


def install(patches: Patches) -> None:
    _devices(patches)
    _memory(patches)
    _random_numbers(patches)
    _legacy_types(patches)
    _not_imitated(patches)


def _nothing(*args: Any, **kwargs: Any) -> None: ...


def _named(machine: Machine, device: Any) -> Device:
    """In `torch.cuda`, no device means the current one."""
    return machine.device("cuda" if device is None else getattr(device, "idx", device))


def _devices(patches: Patches) -> None:
    machine = patches.machine

    def current() -> int:
        return machine.current.index

    def exchange(index: int) -> int:
        if index < 0:
            return -1
        previous, machine.current.index = current(), index
        machine.device(index)
        return previous

    patches.replace(
        torch.cuda,
        is_available=lambda: True,
        is_initialized=lambda: machine.is_initialized,
        init=machine.use_gpu,
        device_count=lambda: machine.count,
        current_device=current,
        get_device_properties=lambda device=None: _PROPERTIES,
        get_arch_list=lambda: ["sm_80"],
        can_device_access_peer=lambda device, peer_device: True,
        is_current_stream_capturing=lambda: False,
        synchronize=_nothing,
        _exchange_device=exchange,
        _maybe_exchange_device=exchange,
        _lazy_call=_nothing,
    )
    patches.replace(
        torch._C,
        _cuda_setDevice=exchange,
        _accelerator_getAccelerator=lambda: torch.device("cuda"),
        _accelerator_getDeviceIndex=current,
        _accelerator_setDeviceIndex=exchange,
        _accelerator_exchangeDevice=exchange,
        _accelerator_maybeExchangeDevice=exchange,
        _accelerator_synchronizeDevice=_nothing,
    )
    patches.replace(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing, mark=_nothing)
    patches.replace(torch.cuda.nvtx, range_start=_nothing, range_end=_nothing)
    patches.replace(torch.cuda.profiler, start=_nothing, stop=_nothing)
    patches.replace(torch.backends.cudnn, is_acceptable=lambda tensor: False)


def _memory(patches: Patches) -> None:
    machine = patches.machine

    def used(device: Any) -> int:
        machine.log.not_imitated("memory figures count only the tensors that exist now, and have no peak")
        return machine.tracker.bytes_on(_named(machine, device))

    def memory_stats(device: Any = None) -> dict[str, int]:
        keys = [
            f"{kind}_bytes.all.{when}" for kind in ("allocated", "reserved") for when in ("current", "peak")
        ]
        return collections.defaultdict(int, dict.fromkeys(keys, used(device)))

    def free_and_total(device: Any = None) -> tuple[int, int]:
        return _PROPERTIES.total_memory - used(device), _PROPERTIES.total_memory

    resets = dict.fromkeys(
        ("empty_cache", "reset_peak_memory_stats", "reset_accumulated_memory_stats"), _nothing
    )
    for module in (torch.cuda, torch.accelerator):
        patches.replace(module, memory_stats=memory_stats, **resets)
    patches.replace(torch.cuda, memory_summary=lambda device=None, **_: f"{used(device):,} bytes are in use")
    patches.replace(torch.accelerator, get_memory_info=free_and_total)
    patches.replace(
        torch.cuda,
        mem_get_info=free_and_total,
        ipc_collect=_nothing,
        set_per_process_memory_fraction=_nothing,
    )


class _GpuGenerator(torch.Generator):
    device: Any = None

    def __reduce__(self) -> Any:
        return _gpu_generator, (self.device, self.get_state())


def _gpu_generator(device: torch.device, state: torch.Tensor | None = None) -> _GpuGenerator:
    generator = _GpuGenerator()
    generator.device = device
    if state is not None:
        generator.set_state(state)
    return generator


def _random_numbers(patches: Patches) -> None:
    """Every device draws from the CPU's default generator."""
    machine, shared, on_host = patches.machine, torch.default_generator, torch.Generator

    def generator(device: Any = "cpu") -> Any:
        return on_host(device) if machine.device(device) is CPU else _gpu_generator(torch.device(device))

    def manual_seed(seed: int) -> None:
        shared.manual_seed(int(seed))

    def set_state(call: str, new_state: torch.Tensor, device: Any = None) -> None:
        machine.require_host(call, new_state, "its state")
        if new_state.shape == shared.get_state().shape:
            shared.set_state(new_state)
        else:
            machine.log.not_imitated("a real GPU's random state is ignored")

    patches.replace_class(torch, "Generator", generator, lambda value: False)
    patches.replace(torch, set_rng_state=functools.partial(set_state, "torch.set_rng_state"))
    patches.replace(
        torch.cuda,
        manual_seed=manual_seed,
        manual_seed_all=manual_seed,
        seed=_nothing,
        seed_all=_nothing,
        initial_seed=shared.initial_seed,
        get_rng_state=lambda device="cuda": shared.get_state(),
        set_rng_state=functools.partial(set_state, "torch.cuda.set_rng_state"),
    )
    generators = (_gpu_generator(torch.device("cuda", index)) for index in range(machine.count))
    patches.set(torch.cuda, "default_generators", tuple(generators))


def _legacy_types(patches: Patches) -> None:
    """`torch.cuda.FloatTensor` and its kin."""
    machine = patches.machine

    def make(name: str, *args: Any, device: Any = None) -> torch.Tensor:
        tensor = getattr(torch, name)(*args).clone()
        machine.tracker.set(tensor, Record.here(_named(machine, device), f"torch.cuda.{name}"))
        return tensor

    def is_instance(name: str, value: Any) -> bool:
        return isinstance(value, getattr(torch, name)) and value.is_cuda

    def set_default(original: Callable[[Any], None], kind: Any) -> None:
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        original(name.replace(".cuda", ""))
        if ".cuda." in name:
            machine.log.not_imitated("torch.Tensor(...) stays on the CPU, whatever the default tensor type")
        torch.set_default_device("cuda" if ".cuda." in name else None)

    for name in LEGACY_DTYPES:
        patches.replace_class(
            torch.cuda, name, functools.partial(make, name), functools.partial(is_instance, name)
        )
    patches.wrap(torch, "set_default_tensor_type", set_default)


def _not_imitated(patches: Patches) -> None:
    machine = patches.machine

    def refuse() -> NoReturn:
        """What has not been replaced starts by initializing CUDA."""
        callers = (
            frame for frame in stack.frames() if "cuda" in frame.f_globals.get("__name__", "").split(".")
        )
        names = [
            f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}"
            for frame in callers
            if stack.owner_of(frame.f_code.co_filename) is stack.Owner.PLATFORM
        ]
        text = f"{names[-1] if names else 'native code that uses CUDA'} needs a real GPU"
        machine.log.not_imitated(text)
        raise DeviceError(f"{text}, which devir.check cannot imitate; skip this call while checking")

    def graph(*args: Any, **kwargs: Any) -> Any:
        def replay() -> None:
            machine.log.not_imitated("replaying a CUDA graph does nothing, so its results keep their values")

        methods = dict.fromkeys(("capture_begin", "capture_end", "reset", "pool"), _nothing)
        return SimpleNamespace(replay=replay, **methods)

    def capture(*args: Any, **kwargs: Any) -> Any:
        machine.log.not_imitated("this code runs once, and is not captured in a CUDA graph")
        return contextlib.nullcontext()

    def graphed(callables: Any, *args: Any, **kwargs: Any) -> Any:
        machine.log.not_imitated("these functions run as they are, and not as CUDA graphs")
        return callables

    def profile(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if kwargs.pop("use_cuda", False) | (kwargs.pop("use_device", None) is not None):
            machine.log.not_imitated("the profiler records only the CPU")
        original(*args, **{**kwargs, "use_cpu": True})

    patches.wrap(torch.autograd.profiler.profile, "__init__", profile)
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        patches.replace(module, _lazy_init=refuse)
    patches.replace_class(torch.cuda, "CUDAGraph", graph, lambda value: False)
    patches.replace(torch.cuda, graph=capture, make_graphed_callables=graphed, graph_pool_handle=_nothing)
