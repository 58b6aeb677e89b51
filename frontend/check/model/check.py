"""`devir.check`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from devir.frontend.check import stack
from devir.frontend.check.model.placement import dispatch, moved_input, read_device, read_device_map
from devir.frontend.check.model.snapshot import preserved
from devir.frontend.check.report import Report
from devir.frontend.check.session import running
from devir.frontend.check.tracker import Record
from devir.frontend.device_rules import leading_device
from devir.runtime.errors import ArgumentError


@stack.boundary
def check(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    device: Any = "cuda",
    device_map: Mapping[str, Any] | None = None,
) -> Report:
    """Would `model(*args, **kwargs)` run after `model.to(device)`, with its inputs there too?

    `model` is a module, a module's method such as `model.generate`, or a function. With `device_map`, from
    submodules' paths to devices, it runs as under Accelerate. No GPU is needed, and the model is left as it
    was.
    """
    if not callable(model):
        raise ArgumentError(f"cannot check a {type(model).__name__}; pass an nn.Module or a function")
    if not isinstance(kwargs, Mapping | None):
        raise ArgumentError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    args = tuple(args) if type(args) in (tuple, list) else (args,)
    function = model.func if isinstance(model, functools.partial) else model
    owner = getattr(function, "__self__", function)
    module = owner if isinstance(owner, nn.Module) else None
    target = read_device(device)
    places = {} if device_map is None else read_device_map(module, device_map)
    if places:
        target = (
            leading_device(places.values()) if "" in places else leading_device([*places.values(), target])
        )
        places.setdefault("", read_device(device))
    count = 1 + max(each.index or 0 for each in (target, *places.values()))

    with preserved(model, args, kwargs) as from_gpus, running(max(count, 2)) as machine:
        for tensor, home in from_gpus:
            machine.tracker.set(tensor, Record.here(read_device(home)))
        if module is not None and len(set(places.values())) > 1:
            dispatch(machine.tracker, module, places)
        elif module is not None:
            module.to(str(target))
        args, kwargs = moved_input((args, dict(kwargs or {})), target)
        with running(machine.count):  # The report leaves out the costs of getting there.
            report = machine.log.report
            try:
                model(*args, **kwargs)
            except Exception as error:
                if report.errors:
                    error.add_note(f"Before this, devir.check found:\n{report}")
                raise
    return report
