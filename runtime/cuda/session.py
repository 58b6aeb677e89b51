"""The GPUs' part in a call: how it begins, ends and breaks off in their streams."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from devir.runtime.cuda.faults import Faults
from devir.runtime.cuda.machines import Machine
from devir.runtime.cuda.steps import StepBinder
from devir.runtime.cuda.streams import Streams
from devir.runtime.device import Device, DeviceType
from devir.runtime.errors import DeviceError, Error, ExecutionError
from devir.runtime.execute.backend import Action, Batch, Run, Session
from devir.runtime.interop.adapter import Adapter, Allocation, Maker, Signature
from devir.runtime.interop.devir_adapter import DEVIR
from devir.runtime.memory import layout
from devir.runtime.plan import Executable, Plan, Record, State, Step, Wait


class CudaSession(Session):
    def __init__(
        self, machine: Machine, executable: Executable, kernels: dict[Device, dict[str, Any]]
    ) -> None:
        self._driver, self.is_emulated = machine.driver, machine.driver.is_emulated
        self._streams = Streams(self._driver, _gpus(executable))
        self._faults = Faults(machine, executable.entries, self._streams)
        self._binder = StepBinder(self._driver, kernels, executable.budgets, self._streams, self._faults)

    def prepare(self, steps: Sequence[Any]) -> list[Batch]:
        return [Batch([step], self._binder.prepare(step)) for step in steps]

    def wrap(self, run: Run) -> Run:
        return functools.partial(self._run, run)

    def _run(self, run: Run, values: Sequence[Any]) -> list[Any]:
        selection = self._driver.selection()
        try:
            return run(values)
        except BaseException as error:
            # The traceback keeps the call's results and dense copies alive until then.
            if (earlier := self._abandon()) and isinstance(error, ExecutionError):
                raise earlier from None
            raise
        finally:
            self._streams.forget_callers()
            self._driver.restore(selection)

    def _abandon(self) -> ExecutionError | None:
        """A GPU's fault, which may well be what made a later CPU kernel fail."""
        self._streams.abandon()
        with contextlib.suppress(Error):
            return self._faults.first()
        return None

    def check_faults(self) -> None:
        if fault := self._faults.first():
            raise fault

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
        adapters = {gpu: self._adapters_on(gpu, plan, key, adapter) for gpu in _gpus(plan)}
        callers = {
            gpu: [each.stream_finder(gpu.index or 0) for each in used or [DEVIR]]
            for gpu, used in adapters.items()
        }
        # A devir tensor has no stream, so its work must have ended before it is seen or dropped. And the
        # emulator reports an error only once it runs the work.
        finish = self.is_emulated or any(DEVIR in used for used in adapters.values())
        finish |= any(isinstance(each, State) for each in plan.bindings)  # It is read in the default stream.
        return [functools.partial(self._streams.begin, callers)], [
            functools.partial(self._streams.end, callers, finish)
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
        driver, stream = self._driver, self._streams.of_step(step)
        driver.select(stream.ordinal)
        start, end = driver.new_event(timed=True), driver.new_event(timed=True)
        driver.record(start, stream.handle)
        action()
        driver.record(end, stream.handle)
        driver.finish_event(end)
        return None, driver.seconds_between(start, end)


def _gpus(user: Executable | Plan) -> list[Device]:
    return [device for device in user.devices() if device.type is DeviceType.CUDA]
