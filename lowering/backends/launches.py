"""Gives the fusions of a function their buffers, kernels and launches, in order."""

from __future__ import annotations

from collections.abc import Hashable

from devir.dialect.definition.op import Role
from devir.dialect.mlir import ir
from devir.dialect.ops.indexing import Scatter
from devir.dialect.ops.views import Reshape
from devir.lowering.backends.interface import build_kernel
from devir.lowering.backends.kernel import Kernel, Schedule
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.host.builder import HostBuilder
from devir.lowering.host.provenance import describe_launch

# The most fusions in one launch, whose results all need memory at once.
MAX_SIBLINGS = 4


class Launches:
    """A fusion may wait for siblings, which read the same result as it does and can share its launch."""

    def __init__(self, host: HostBuilder, defined: dict[Hashable, Kernel]) -> None:
        self._host, self._defined = host, defined
        self._waiting: list[Fusion] = []
        self._built: dict[Hashable, Kernel] = {}

    def add(self, fusion: Fusion, replaced: ir.Value | None) -> None:
        """`replaced` is the input whose buffer the result is to have, if any."""
        host, result = self._host, fusion.fused.results[0]
        if replaced is not None and isinstance(fusion.root.op, Scatter):
            host.buffers[result] = host.buffers[replaced]
            fusion.overwrite(replaced)
        elif replaced is not None or _only_renames(fusion):
            host.buffers[result] = host.buffers[fusion.buffers[0]]
            return
        is_empty = fusion.root.type.numel == 0
        can_share = not is_empty and self._kernel(fusion).can_share_launch and not _can_fail_midway(fusion)
        if not (can_share and self._is_sibling(fusion)):
            self.flush()
        for value in () if fusion.overwrites else fusion.fused.results:
            host.buffers[value] = host.temporary(host.graph.type_of(value))[0]
        self._waiting += [] if is_empty else [fusion]
        if not can_share:
            self.flush()

    def flush(self) -> None:
        """Launches those that wait."""
        host, fusions, self._waiting = self._host, self._waiting, []
        if not fusions:
            return
        whole, key = fusions[0], fusions[0].key()
        if len(fusions) > 1:
            whole = Fusion.union(fusions)
            key = whole.key(), *(fusion.key() for fusion in fusions)
        location, host.location = host.location, fusions[-1].fused.location
        if key not in self._defined:
            kernel = self._kernel(fusions[0])
            if len(fusions) > 1:
                kernel = kernel.sharing_launch(
                    whole, [build_kernel(each, Schedule(each.schedule)) for each in fusions]
                )
            kernel.define(host)
            self._defined[key] = kernel
        outputs = [host.sized(value) for fusion in fusions for value in fusion.fused.results]
        describe_launch(self._defined[key].launch(host, whole, outputs), whole)
        host.location = location

    def _kernel(self, fusion: Fusion) -> Kernel:
        if (key := fusion.key()) not in self._built:
            self._built[key] = self._defined.get(key) or build_kernel(fusion, Schedule(fusion.schedule))
        return self._built[key]

    def _is_sibling(self, fusion: Fusion) -> bool:
        """Whether it shares an input with those that wait, and none touches what another writes."""
        buffers, waiting = self._host.buffers, self._waiting
        read = {value for each in waiting for value in each.buffers}
        written = {buffers[value] for each in waiting for value in each.fused.results}
        overwritten = {buffers[fusion.fused.results[0]]} if fusion.overwrites else set()
        return (
            len(waiting) < MAX_SIBLINGS
            and any(map(_is_computed, read.intersection(fusion.buffers)))
            and written.isdisjoint({buffers[value] for value in fusion.buffers} | overwritten)
            and overwritten.isdisjoint(buffers[value] for value in read)
        )


def _can_fail_midway(fusion: Fusion) -> bool:
    """Such a kernel has to end before any state is written. A scatter that fails writes nothing."""
    return any(node.op.role is not Role.ANCHOR and node.op.can_fail(node.type) for node in fusion.nodes)


def _is_computed(value: ir.Value) -> bool:
    return isinstance(value, ir.OpResult) and value.owner.name == "devir.fused"


def _only_renames(fusion: Fusion) -> bool:
    """Whether it reshapes a kernel's result that nothing else reads."""
    if len(fusion.results) > 1 or len(fusion.buffers) != 1:
        return False
    (source,) = fusion.buffers
    is_reshape = all(isinstance(node.op, Reshape) for node in fusion.nodes)
    return is_reshape and _is_computed(source) and len(list(source.uses)) == 1
