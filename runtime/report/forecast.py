"""What `device="auto"` chose, in words."""

from __future__ import annotations

from devir.runtime.plan.forecast import Forecast, LayerGroup
from devir.runtime.report.wording import counted
from devir.runtime.units import format_bytes


def forecast_lines(forecast: Forecast) -> list[str]:
    alternatives = [f"{_duration(forecast.cpu_time)} on the CPU alone"]
    if any(group.is_streamed or group.device.is_cpu for group in forecast.groups):
        alternatives[:0] = [
            f"{_duration(forecast.rest_streamed_time)} streaming all that is not resident",
            f"{_duration(forecast.rest_on_cpu_time)} computing that on the CPU",
        ]
    return [
        f"the cost model expects {_duration(forecast.time)}, against {', '.join(alternatives)}",
        *map(_group_line, forecast.groups),
    ]


def _group_line(group: LayerGroup) -> str:
    times = {"resident": group.resident_time, "streamed": group.streamed_time, "on the CPU": group.cpu_time}
    way = "computed on" if group.device.is_cpu else "streamed to" if group.is_streamed else "resident on"
    names, nbytes = list(group.nbytes), sum(group.nbytes.values())
    span = names[0] if len(names) == 1 else f"first {names[0]}, last {names[-1]}"
    expected = ", ".join(f"{_duration(time)} {name}" for name, time in times.items() if time is not None)
    layers = (
        f"{counted(len(names), 'layer')}{' with state' * group.is_state} ({format_bytes(nbytes)}; {span})"
    )
    return f"{way} {group.device}: {layers}: {expected}"


def _duration(nanoseconds: int) -> str:
    return f"{nanoseconds / 1e6:,.{1 if nanoseconds >= 10**7 else 3}f} ms"
