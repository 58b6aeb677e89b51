"""A lane of a program that uses GPUs."""

from __future__ import annotations

import contextlib
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from devir.runtime.cuda import machines, work
from devir.runtime.cuda.faults import Faults
from devir.runtime.cuda.installation import Installer
from devir.runtime.cuda.streams import Callers, Queues
from devir.runtime.device import Device
from devir.runtime.errors import DeviceError, Error, ExecutionError
from devir.runtime.execute import steps
from devir.runtime.execute.executor import Lane
from devir.runtime.interop.adapter import Adapter, Allocation, Maker, Signature
from devir.runtime.interop.devir_adapter import DEVIR
from devir.runtime.interop.libraries import result_adapter
from devir.runtime.memory import layout
from devir.runtime.memory.storage import Storage
from devir.runtime.plan import Record, Step, Wait


class CudaLane(Lane):
    """It adds streams, events and graphs, and sets itself up anew when other GPUs come into use."""

    def __init__(
        self,
        installer: Installer,
        schedule: Callable[..., steps.Schedule],
        adapter: Adapter,
        one_by_one: bool,
    ) -> None:
        plan = installer.plan
        self._installer, self._adapter = installer, adapter
        self._groups = steps.one_by_one(plan.steps) if one_by_one else work.batched(plan)
        self._checkpoints = work.checkpoints(plan, self._groups)
        self._schedule = schedule([group for group in self._groups if work.is_for_host(group[0])])
        self._set_up()

    def _set_up(self) -> None:
        plan, installed = self._installer.plan, self._installer.current()
        queues = Queues(installed.machine.driver, plan, self._installer.gpus)
        faults = Faults(installed.machine, plan.steps, queues)
        self._work = work.Work(installed, plan, queues, faults)
        super().__init__(plan, installed.bindings, self._schedule, installed.recycler, self._adapter)
        self._queues, self._faults, self._host_memory = queues, faults, installed.host_memory
        self._machine, self._driver = installed.machine, installed.machine.driver
        self.is_emulated = self._driver.is_emulated

    def run(self, values: Sequence[Any]) -> list[Any]:
        if machines.in_use() is not self._machine:
            self._set_up()
        selection = self._driver.selection()
        try:
            return super().run(values)
        except BaseException as error:
            # The traceback keeps the call's results and dense copies alive until then.
            if (earlier := self._abandon()) and isinstance(error, ExecutionError):
                raise earlier from None
            raise
        finally:
            self._queues.forget_callers()
            self._driver.restore(selection)

    def _abandon(self) -> ExecutionError | None:
        """A GPU's fault, which may well be what made a later CPU kernel fail."""
        self._queues.abandon()
        with contextlib.suppress(Error):
            return self._faults.first()
        return None

    def _has_own_tensors(self, adapter: Adapter) -> bool:
        return not self.is_emulated and adapter.has_gpu_tensors()

    def _maker(self, adapter: Adapter, result: Allocation) -> Maker:
        if not result.device.is_cpu and self._has_own_tensors(adapter):
            layout.check_shape(result.shape, result.dtype.itemsize)
            return adapter.gpu_maker(result, self._driver.on)
        return super()._maker(adapter, result)

    def _allocate_arena(self, nbytes: int, device: Device) -> Storage:
        self._recycler.clear()  # Spare results are worth less than an arena that fits.
        return Storage.allocate(nbytes, device, self._host_memory if device.is_cpu else None)

    def _actions(
        self, words: array[int], key: tuple[Signature, ...]
    ) -> list[tuple[steps.Action, Sequence[Any]]]:
        on_host = iter(self._schedule.actions(words))
        body = [
            next(on_host) if work.is_for_host(group[0]) else (self._work.action(group, words), group)
            for group in self._groups
        ]
        for position in self._checkpoints[::-1] if self._faults else ():
            body.insert(position, (functools.partial(_raise_first, self._faults), ()))
        adapters = {gpu: self._adapters_on(gpu, key) for gpu in self._installer.gpus}
        streams = [
            [adapter.stream_finder(gpu.index or 0) for adapter in used or [DEVIR]]
            for gpu, used in adapters.items()
        ]
        # A devir tensor has no stream, so its work must have ended before it is seen or dropped. And the
        # emulator reports an error only once it runs the work.
        finish = self.is_emulated or any(DEVIR in used for used in adapters.values())
        finish |= bool(self._installer.states.bindings)  # The next call may come in any stream.
        end = functools.partial(_end, self._queues, self._faults, streams, finish)
        return [(functools.partial(self._queues.begin, streams), ()), *body, (end, ())]

    def _adapters_on(self, gpu: Device, key: tuple[Signature, ...]) -> list[Adapter]:
        """The adapters of the call's tensors on a GPU."""
        given = [
            each[0]
            for argument, each in zip(self._plan.arguments, key, strict=True)
            if argument.device == gpu
        ]
        if self.is_emulated and any(adapter is not DEVIR for adapter in given):
            raise DeviceError(
                f"{gpu} is emulated, but an argument is on the real one; make it with devir.tensor"
            )
        if any(result.device == gpu for result in self._plan.results):
            adapter = result_adapter(key, self._adapter)
            given.insert(0, adapter if self._has_own_tensors(adapter) else DEVIR)
        return list(dict.fromkeys(given))

    def timed(self, action: steps.Action, step: Step) -> tuple[int | None, float]:
        queue = self._queues.of.get(work.stream_of(step))
        if queue is None or isinstance(step, Record | Wait):
            return super().timed(action, step)
        driver = self._driver
        driver.select(queue.ordinal)
        start, end = driver.new_event(timed=True), driver.new_event(timed=True)
        driver.record(start, queue.handle)
        action()
        driver.record(end, queue.handle)
        driver.finish_event(end)
        return None, driver.seconds_between(start, end)


def _end(queues: Queues, faults: Faults, streams: Callers, finish: bool) -> None:
    queues.end(streams, finish)
    _raise_first(faults)


def _raise_first(faults: Faults) -> None:
    if faults and (fault := faults.first()):
        raise fault
