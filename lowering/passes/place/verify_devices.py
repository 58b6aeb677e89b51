from __future__ import annotations

from collections.abc import Iterator, Sequence

from devir.dialect.diagnostics import CompileError, Diagnostic
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.lowering.placement import flow
from devir.lowering.placement.intent import Intent


class VerifyDevices(Pass, name="verify-devices"):
    """Reports every op that has an operand on another device, and what put each operand where it is.

    As in PyTorch, a rank-0 CPU tensor may stand beside those of any device. With `placed` it may not, and
    every tensor must have a device with an index: that is what code generation relies on.
    """

    stable = True
    placed: bool = False

    def run(self, module: Module) -> None:
        errors: list[Diagnostic] = []
        for function in module.functions():
            sites = flow.sites_of(function)
            if self.placed and not any(_unplaced(sites)):
                continue
            errors += Intent(sites).mismatches or (_unplaced(sites) if self.placed else ())
        if errors:
            raise CompileError(*errors)


def _unplaced(sites: Sequence[flow.Site]) -> Iterator[Diagnostic]:
    for site in sites:
        if site.device is None:
            problem = "has no device; run --assign-devices"
        elif site.device.index is None:
            problem = f"is on {site.device}, without an index; run --resolve-default-device"
        elif site.name != flow.COPY and any(
            source.device not in (site.device, None) for source in site.inputs
        ):
            problem = f"is on {site.device}, unlike an operand; run --insert-device-copies"
        else:
            continue
        yield Diagnostic.error(site.value.location, f"{flow.describe_value(site.value)} {problem}")
