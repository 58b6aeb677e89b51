"""What `device="auto"` chose for an entry, and the times that the cost model expects, in nanoseconds."""

from __future__ import annotations

from devir.runtime.device import Device
from devir.runtime.plan.records import record


@record("layer_group")
class LayerGroup:
    """The layers that run in one way, and their time in each way. State cannot be streamed."""

    device: Device
    is_streamed: bool
    nbytes: dict[str, int]  # by the name of each layer's first weight or state
    resident_time: int
    streamed_time: int | None
    cpu_time: int

    @property
    def is_state(self) -> bool:
        return self.streamed_time is None


@record("forecast")
class Forecast:
    """The times of a call: as chosen, with all other layers than the resident ones run in one way, and
    with no GPU.
    """

    groups: tuple[LayerGroup, ...]
    time: int
    rest_streamed_time: int
    rest_on_cpu_time: int
    cpu_time: int
