"""The GPUs' part in a call: how it begins, ends and breaks off in their streams."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from devir.runtime.cuda.faults import Faults
from devir.runtime.cuda.machines import Machine
from devir.runtime.cuda.steps import StepBinder
from devir.runtime.cuda.streams import Caller, Streams
from devir.runtime.device import Device, DeviceType
from devir.runtime.errors import DeviceError, ExecutionError
from devir.runtime.execute.backend import Action, Batch, Run, Session
from devir.runtime.interop.adapter import Adapter, Allocation, Maker, Signature
from devir.runtime.interop.devir_adapter import DEVIR
from devir.runtime.interop.devir_tensor import Tensor
from devir.runtime.interop.libraries import find_adapter
from devir.runtime.memory import layout
from devir.runtime.plan import HOST, Allocate, Executable, Launch, Plan, Record, Step, Wait, stream_of

_adapter_of: Callable[[type], Adapter | None] = functools.cache(find_adapter)


class CudaSession(Session):
    def __init__(
        self, machine: Machine, executable: Executable, kernels: dict[Device, dict[str, Any]]
    ) -> None:
        self._driver, self.is_emulated = machine.driver, machine.driver.is_emulated
        self._streams = Streams(self._driver, _gpus(executable))
        self._faults = Faults(machine, executable.entries)
        self._binder = StepBinder(self._driver, kernels, executable.budgets, self._streams, self._faults)
        self._gpus = {plan.name: _gpus(plan) for plan in executable.entries}
        self._not_capturable = {plan.name: _why_not_capturable(plan) for plan in executable.entries}

    def prepare(self, plan: Plan, steps: Sequence[Any]) -> list[Batch]:
        varying = plan.varying_slots()
        return [Batch([step], self._binder.prepare(step, varying)) for step in steps]

    def wrap(self, plan: Plan, run: Run) -> Run:
        on_gpus = [at for at, each in enumerate(plan.arguments) if each.device in self._gpus[plan.name]]
        return functools.partial(self._run, run, on_gpus)

    def _run(self, run: Run, on_gpus: Sequence[int], values: Sequence[Any]) -> list[Any]:
        selection = self._driver.selection()
        try:
            results = run(values)
            # The emulator reports an error only once it runs the work.
            if self.is_emulated or any(map(_has_unknown_streams, map(values.__getitem__, on_gpus))):
                self._streams.finish()
            return results
        except BaseException as error:
            # The traceback keeps the call's results and dense copies alive until then.
            self._streams.abandon()
            fault = self._faults.first()  # It may well be what made a later CPU kernel fail.
            self._faults.reset()
            if fault and isinstance(error, ExecutionError):
                raise fault from None
            raise
        finally:
            self._driver.restore(selection)

    def check_faults(self) -> None:
        if fault := self._faults.first():
            raise fault

    def finish(self) -> None:
        self._streams.finish()

    @property
    def captured_calls(self) -> int:
        return self._streams.captured_calls

    def _has_own_tensors(self, adapter: Adapter) -> bool:
        return not self.is_emulated and adapter.has_gpu_tensors()

    def maker(self, adapter: Adapter, result: Allocation) -> Maker | None:
        if not self._has_own_tensors(adapter):
            return None
        layout.check_shape(result.shape, result.dtype.itemsize)
        return adapter.gpu_maker(result, self._driver.on)

    def brackets(
        self, plan: Plan, key: Sequence[Signature], adapter: Adapter
    ) -> tuple[list[Action], list[Action]]:
        callers: list[Caller] = []
        not_capturable = self._not_capturable[plan.name]
        for gpu in self._gpus[plan.name]:
            used = self._adapters_on(gpu, plan, key, adapter) or [DEVIR]
            callers.append(self._streams.caller(gpu, [each.stream_finder(gpu.index or 0) for each in used]))
            if len(used) > 1:
                not_capturable = "its tensors are of several libraries; pass only the capturing library's"
        return [functools.partial(self._streams.begin, callers, not_capturable)], [
            functools.partial(self._streams.end, callers)
        ]

    def _adapters_on(
        self, gpu: Device, plan: Plan, key: Sequence[Signature], of_results: Adapter
    ) -> list[Adapter]:
        """The adapters of the call's tensors on a GPU."""
        given = [
            each[0] for argument, each in zip(plan.arguments, key, strict=True) if argument.device == gpu
        ]
        if self.is_emulated and any(adapter is not DEVIR for adapter in given):
            raise DeviceError(
                f"{gpu} is emulated, but an argument is on the real one; make it with devir.tensor"
            )
        if any(result.device == gpu for result in plan.results):
            given.insert(0, of_results if self._has_own_tensors(of_results) else DEVIR)
        return list(dict.fromkeys(given))

    def timed(self, action: Action, step: Step) -> tuple[int | None, float]:
        if isinstance(step, Record | Wait):
            return super().timed(action, step)
        driver, stream = self._driver, self._streams.select(self._streams[stream_of(step)])
        start, end = driver.new_event(timed=True), driver.new_event(timed=True)
        driver.record(start, stream)
        action()
        driver.record(end, stream)
        driver.finish_event(end)
        return None, driver.seconds_between(start, end)


def _gpus(user: Executable | Plan) -> list[Device]:
    return [device for device in user.devices() if device.type is DeviceType.CUDA]


def _has_unknown_streams(value: Any) -> bool:
    """Whether a library whose stream devir cannot ask for may use the tensor after the call."""
    if isinstance(value, Tensor):
        return value.storage.allocator is None or value.storage.is_shared
    return _adapter_of(type(value)) is DEVIR


def _why_not_capturable(plan: Plan) -> str | None:
    steps = [step for step in plan.flat_steps() if not isinstance(step, Allocate)]
    if failing := [step.location for step in steps if isinstance(step, Launch) and step.faults]:
        return f"it must wait to see whether the op at {failing[0]} failed; call it outside the capture"
    if any(stream_of(step) == HOST for step in steps):
        return "part of it runs on the CPU; compile it with all its arguments, ops and results on the GPU"
    return "it uses several GPUs; call it outside the capture" if len(_gpus(plan)) > 1 else None
