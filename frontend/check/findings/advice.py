"""Words an error for the user: what each tensor is, where it was made, and how to mend it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from devir.frontend.check import stack
from devir.frontend.check.findings.log import Explanation
from devir.frontend.check.stack import Line, call_name
from devir.frontend.check.tracker import Record, Tracker
from devir.frontend.device_rules import MOVES, Operand, tensors_in
from devir.frontend.torch_internals import is_factory
from devir.runtime.device import Device


@dataclass
class Holder:
    """A running module's attribute that a misplaced tensor comes from."""

    name: str
    fix: str
    weights: list[torch.Tensor]  # of the modules that the fix moves, whose other layers would fail in turn
    line: Line | None = None  # that assigns it


def explain_conflict(
    tracker: Tracker, call: Any, stray: Operand, anchor: Operand, holder: Holder | None
) -> Explanation:
    name, record = call_name(call), tracker.record(stray.tensor)
    if anchor.name == "indices":
        problem = f"a tensor on {stray.device} is indexed with one on {anchor.device}"
    elif stray.is_written:
        problem = f"{name} writes to a tensor on {stray.device} from one on {anchor.device}"
    else:
        problem = f"{name} mixes tensors on {stray.device} and {anchor.device}"
    device = f"{_variable(anchor.tensor) or _variable_on(tracker, anchor.device) or 'x'}.device"
    if _running(torch.optim.Optimizer):
        fix = "move the model before making its optimizer or loading the optimizer's state"
    elif holder:
        fix = holder.fix
    elif stray.device.is_cpu and is_factory(record.call):
        fix = f"pass device={device} to {call_name(record.call)}"
    elif record.call == "torch.load":
        fix = f"pass map_location={device} to torch.load"
    else:
        fix = f"move the one on {stray.device} with .to({device}), and use the result"
    if anchor.name == "indices" and not holder:
        fix += ", or move the index with .cpu()"
    return f"{problem}; {fix}", [describe(tracker, stray.tensor, holder), describe(tracker, anchor.tensor)]


def describe(tracker: Tracker, tensor: torch.Tensor, holder: Holder | None = None) -> str:
    record = tracker.record(tensor)
    subject = f"the tensor on {record.device}"
    if holder:
        line = record.line if record.call else holder.line
        return f"{subject} comes from {holder.name}" + (f", made at {line}" if line else "")
    if variable := _variable(tensor):
        subject = f"`{variable}`, on {record.device},"
    if record.call is None:
        return f"{subject} was first used at {record.line}"
    verb = "was moved there by" if record.call in MOVES else "comes from"
    return f"{subject} {verb} {call_name(record.call)} at {record.line}"


def find_holder(tracker: Tracker, record: Record) -> Holder | None:
    """Looks for the tensor in the modules that are running, outermost first."""

    def has_it(tensors: list[torch.Tensor]) -> bool:
        return any(tracker.find(tensor) is record for tensor in tensors)

    running = _running(nn.Module)
    for root in running:
        for path, module in root.named_modules():
            prefix = ".".join(filter(None, [type(root).__name__, path]))
            for name, value in _plain_attributes(module):
                weights = [tensor for each in _modules_in(value) for tensor in _state(each)]
                if has_it(tensors_in(value) + weights):
                    fix = _registration(name, value)
                    return Holder(f"{prefix}.{name}", fix, weights, _assigned(module, name))
    for root in running:
        for name, tensor in [*root.named_parameters(), *root.named_buffers()]:
            if has_it([tensor]):
                return _unmoved(tracker, root, name, record, is_nested=root is not running[0])
    return None


def _unmoved(tracker: Tracker, root: nn.Module, name: str, record: Record, is_nested: bool) -> Holder:
    """A registered tensor is misplaced. So is the rest of the largest module around it that is all there."""
    kind, parts = type(root).__name__, name.split(".")
    for depth in range(len(parts)):
        path = ".".join(parts[:depth])
        tensors = _state(root.get_submodule(path))
        if all(tracker.device(tensor) is record.device for tensor in tensors):
            break
    else:
        path, tensors = name, [tensor for tensor in tensors if tracker.find(tensor) is record]
    if not record.device.is_cpu:
        fix = f"move the input to {record.device}, where {kind}.{name} is"
        tensors = []
    elif path:
        fix = f"{kind}.{path} was not moved with the rest, so call .to(device) on the model after setting it"
    elif is_nested:
        fix = f"this {kind} is no submodule, so assign it to self in __init__, or call .to(device) on it"
    else:
        fix = f"move the {kind} with .to(device)"
    return Holder(f"{kind}.{name}", fix, tensors)


def _registration(name: str, value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"use register_buffer, so that model.to() moves self.{name}"
    container = "Dict" if isinstance(value, dict) else "List"
    if _modules_in(value):
        remedy = f"make it an nn.Module{container}"
    elif any(isinstance(tensor, nn.Parameter) for tensor in tensors_in(value)):
        remedy = f"make it an nn.Parameter{container}"
    else:
        remedy = "register its tensors with self.register_buffer"
    return f"model.to() does not look inside self.{name}, so {remedy}"


def _plain_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    # An RNN also keeps its parameters in a list.
    own = ("_parameters", "_buffers", "_modules", "_flat_weights")
    return ((name, value) for name, value in vars(module).items() if name not in own)


def _modules_in(value: Any) -> list[nn.Module]:
    if isinstance(value, nn.Module):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [module for item in items for module in _modules_in(item)]


def _state(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _running(kind: type) -> list[Any]:
    """The objects of this type whose methods are on the stack, outermost first."""
    # Reading the variables of a frame that has no `self` would only keep its tensors alive.
    methods = (frame for frame in stack.frames() if frame.f_code.co_varnames[:1] == ("self",))
    selves = [frame.f_locals.get("self") for frame in methods]
    return list({id(each): each for each in reversed(selves) if isinstance(each, kind)}.values())


def _variable(tensor: torch.Tensor) -> str | None:
    """What the user's code calls this tensor."""
    variables = stack.users_frame().f_locals
    return next((name for name, value in variables.items() if value is tensor), None)


def _variable_on(tracker: Tracker, device: Device) -> str | None:
    variables = stack.users_frame().f_locals
    tensors = ((name, value) for name, value in variables.items() if isinstance(value, torch.Tensor))
    return next((name for name, tensor in tensors if tracker.device(tensor) is device), None)


def _assigned(module: nn.Module, name: str) -> Line | None:
    """The line of a constructor that sets an attribute, for a module that was made before the check."""
    for kind in type(module).__mro__:
        try:
            constructor = inspect.unwrap(vars(kind)["__init__"])
            lines, first = inspect.getsourcelines(constructor)
        except (KeyError, OSError, TypeError):
            continue
        for number, line in enumerate(lines, first):
            if re.search(rf"\bself\.{re.escape(name)}\s*(:[^=]+)?=[^=]", line):
                return Line(constructor.__code__.co_filename, number)
    return None
