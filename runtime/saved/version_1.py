"""Turns the manifest of a version-1 file into that of version 2. Both are JSON values.

Version 1 had one entry, tagged its records by their Python class, and left it to the runtime to find the
graphs and the places at which to look for faults.
"""

from __future__ import annotations

import itertools
import re
from typing import Any

from devir.runtime.plan import SHORTEST_GRAPH

Json = Any

_STATE = "#state "


def upgraded(manifest: Json) -> Json:
    manifest = _retagged(manifest)
    old, weights = manifest["executable"], dict(manifest["weights"]["dict"])
    plan, notes = old["plan"], old.get("notes")
    provenance = dict(notes["steps"]["dict"]) if notes else {}
    steps = [_step(plan, step, provenance.get(position)) for position, step in enumerate(plan["steps"])]
    plan["steps"] = _with_graphs(_with_fault_checks(plan, steps))
    if notes:
        plan["examples"] = {key: notes[key] for key in ("shapes", "symbols", "devices")}
        plan["examples"] |= {"@": "examples", "view_bytes": notes["views"]}
    if cuda := old.get("cuda"):
        cuda |= {"version_1_ir": cuda["emulated"], "emulated": _dict(())}
    code = {"cpu": old["cpu"], "cuda": cuda}
    return {
        "@": "manifest",
        "executable": {
            "@": "executable",
            "entries": [plan],
            "code": _dict((kind, each) for kind, each in code.items() if each),
            "weights": _dict(()),
            "budgets": old.get("budgets", _dict(())),
        },
        "conventions": _dict([(plan["name"], manifest["convention"] | {"@": "convention"})]),
        "threads": manifest["threads"],
        "weights": _dict(pair for pair in weights.items() if not pair[0].startswith(_STATE)),
        "states": _dict(
            (key.removeprefix(_STATE), each) for key, each in weights.items() if key.startswith(_STATE)
        ),
    }


def _dict(pairs: Any) -> Json:
    return {"dict": list(map(list, pairs))}


def _retagged(data: Json) -> Json:
    """`CpuCode` becomes `cpu_code`."""
    if isinstance(data, list):
        return list(map(_retagged, data))
    if not isinstance(data, dict):
        return data
    return {
        key: re.sub("(?<!^)(?=[A-Z])", "_", item).lower() if key == "@" else _retagged(item)
        for key, item in data.items()
    }


def _step(plan: Json, step: Json, note: Json) -> Json:
    kind = step["@"]
    if note:
        step["provenance"] = {key: note[key] for key in ("source", "module", "ops", "result", "reason")}
        step["provenance"]["@"] = "provenance"
    if kind == "cpu_launch":
        step |= {"device": "cpu", "geometry": [step.pop("items"), step.pop("grain")]}
        return _launch(step, 1 + len(note["reads"] if note else ()))
    if kind == "cuda_launch":
        plan["bindings"].append({"@": "literal", "slot": plan["slots"], "value": step.pop("block")[0]})
        step["geometry"] = [step.pop("grid")[0], plan["slots"]]
        plan["slots"] += 1
        return _launch(step, len(step["extents"]))
    if kind == "gemm":
        return _library_call(step)
    return step | {"@": "read_scalar"} if kind == "read" else step


def _launch(step: Json, buffers: int) -> Json:
    arguments = step.pop("arguments")
    return step | {
        "@": "launch",
        "writes": arguments[:1],
        "reads": arguments[1:buffers],
        "scalars": arguments[buffers:],
    }


def _library_call(step: Json) -> Json:
    gemm = {key: step[key] for key in ("m", "n", "k", "batch", "transpose_a", "transpose_b")}
    gemm |= {"@": "cublas_gemm", "dtype": step["a"]["dtype"], "result_dtype": step["c"]["dtype"]}
    for name in "abc":
        old = step[name]
        gemm[name] = {"@": "span", "address": old["buffer"], "nbytes": old["extent"]}
        gemm |= {
            f"offset_{name}": old["offset"],
            f"ld{name}": old["leading"],
            f"stride_{name}": old["stride"],
        }
    kept = {key: step[key] for key in ("device", "location", "provenance") if key in step}
    return kept | {"@": "library_call", "routine": gemm}


def _on_gpu(step: Json) -> bool:
    return step["@"] in ("launch", "library_call") and step["device"] != "cpu"


def _with_fault_checks(plan: Json, steps: list[Json]) -> list[Json]:
    """At the places where `--check-faults` looks, after a wait for all kernels so far."""
    lasting = {each["slot"] for each in plan["arguments"] if each.get("written")}
    lasting |= {each["slot"] for each in plan["bindings"] if each["@"] == "state"}
    events = itertools.count(1 + max((step.get("event", 0) for step in steps), default=0))
    checked: list[Json] = []
    failing: dict[str, None] = {}

    def check() -> None:
        for device, event in zip(failing, events, strict=False):
            for kind, place in (("record", device), ("wait", "cpu")):
                checked.append({"@": kind, "event": event, "stream": {"@": "stream", "device": place}})
        checked.extend([{"@": "check_faults"}] * bool(failing))
        failing.clear()

    have_written = set()
    for step in steps:
        if step["@"] not in have_written and lasting.intersection(step.get("writes", [step.get("target")])):
            have_written.add(step["@"])
            check()
        checked.append(step)
        if _on_gpu(step) and step.get("faults"):
            failing[step["device"]] = None
    check()
    return checked


def _with_graphs(steps: list[Json]) -> list[Json]:
    """Each run of kernels and products on one GPU is a graph."""
    grouped = [step for step in steps if step["@"] == "allocate"]
    rest = (step for step in steps if step["@"] != "allocate")
    for device, run in itertools.groupby(rest, lambda step: _on_gpu(step) and step["device"]):
        inner = list(run)
        grouped += [{"@": "graph", "steps": inner}] if device and len(inner) >= SHORTEST_GRAPH else inner
    return grouped
