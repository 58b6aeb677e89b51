"""A profile in the Trace Event Format, which Perfetto opens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devir.runtime.report.profile import Profile

_KERNELS, _COPIES = 1, 2


def trace_of(profile: Profile) -> dict[str, Any]:
    """Each device is a process, with a thread for its kernels and one for the copies that it receives."""
    processes = {device: number for number, device in enumerate(profile.peak_bytes, 1)}
    events: list[dict[str, Any]] = []

    def add(phase: str, name: str, device: str, thread: int, **rest: Any) -> None:
        # Perfetto takes thread ids to be unique across processes.
        ids = {"pid": processes[device], "tid": 1000 * thread + processes[device]}
        events.append({"ph": phase, "name": name, **ids, **rest})

    def span(step: Any, **details: Any) -> dict[str, Any]:
        return {"ts": step.start * 1e6, "dur": step.seconds * 1e6, "args": details}

    for device in processes:
        name = f"{device} (emulated)" if profile.emulated and device != "cpu" else device
        add("M", "process_name", device, _KERNELS, args={"name": name})
        add("M", "thread_name", device, _KERNELS, args={"name": "kernels"})
        add("M", "thread_name", device, _COPIES, args={"name": "copies to it"})
    for each in profile.kernels:
        add("X", each.kernel, each.device, _KERNELS, cat="kernel", **span(each, location=each.location))
    for copy in profile.transfers:
        timing = span(copy, location=copy.location, bytes=copy.nbytes)
        add("X", f"copy {copy.source} to {copy.target}", copy.target, _COPIES, cat="copy", **timing)
    about = {"emulated": profile.emulated, "peak_bytes": profile.peak_bytes}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}
