"""What a kernel says about itself, and the schedule that it is built from."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, TypeVar

from devir.dialect.builders.array import Array
from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.op import Op
from devir.dialect.diagnostics import Invalid
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir
from devir.dialect.symbolic.sizes import Size
from devir.lowering.fusion.fusion import Fusion
from devir.lowering.host.builder import HostBuilder, SizedBuffer

Setting = TypeVar("Setting", bound=bool | int | str)


class Schedule:
    """A kernel's settings, such as its tile. Those that are `written` in the IR win over its own choice."""

    def __init__(self, written: Mapping[str, bool | int | str], streams_weights: bool = False) -> None:
        self.written = written
        # If so, a kernel that `--stream-weights` can cut is better than a faster one.
        self.streams_weights = streams_weights
        self.chosen: dict[str, bool | int | str] = {}

    def choose(self, name: str, best: Setting, others: Collection[Setting] = ()) -> Setting:
        """`others` are the further values that the kernel can be built with."""
        self.chosen[name] = found = self.written.get(name, best)
        for value in (best, *others):
            if value == found and type(value) is type(found):
                return value
        is_long = isinstance(others, range) and len(others) > 8 and others.step == 1
        valid = [best, *(value for value in others if value != best)]
        choices = f"{min(others)} to {max(others)}" if is_long else " or ".join(map(_spelled, valid))
        raise Invalid(f"has {name} = {_spelled(found)} in its schedule; use {choices}")

    def choose_size(self, name: str, best: Size, others: Collection[int]) -> Size:
        """A setting whose best value may follow the sizes of each call, which is written as "dynamic"."""
        valid: Collection[int | str] = others
        found = self.choose(name, best if isinstance(best, int) else "dynamic", valid)
        return found if isinstance(found, int) else best


def _spelled(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value).lower()


class Kernel:
    """One way to compute fusions on a device type. An instance serves all the fusions that are equal."""

    name: ClassVar[str]
    # The anchor ops that it computes. With none, it computes the fusions that have no anchor.
    computes: ClassVar[tuple[type[Op], ...]] = ()
    # The ops that `prepare` is offered.
    prepares: ClassVar[tuple[type[Op], ...]] = ()
    # Whether it can go on from each element of its anchor to pointwise ops, and store several results.
    takes_epilogue: ClassVar[bool] = False
    # Whether `reads_in_place` looks through pads as well as views.
    reads_padding: ClassVar[bool] = False
    # Whether `sharing_launch` can take this instance.
    can_share_launch = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = name

    @staticmethod
    def prepare(builder: OpBuilder, node: Node) -> Array | None:
        """A replacement for `node` in the form that this kernel wants, or None."""
        return None

    @staticmethod
    def supports(graph: Graph, anchor: Node) -> bool:
        """Whether it can compute this op. That is asked before fusion, and decides what may join the op."""
        return True

    @staticmethod
    def reads_in_place(graph: Graph, anchor: Node, position: int) -> bool:
        """Whether it can read an input through its views. If not, that input is stored first."""
        return False

    @staticmethod
    def takes_gate(graph: Graph, anchor: Node) -> bool:
        """Whether its epilogue can combine the two halves of the last dimension, as `silu(a) * b` does."""
        return False

    @staticmethod
    def takes_prologue(graph: Graph, anchor: Node, position: int, nodes: Sequence[Node]) -> bool:
        """Whether it can compute `nodes`, the last of which it reads through views as an input."""
        return False

    @staticmethod
    def suits(fusion: Fusion) -> bool:
        """Whether it can compute the whole fusion."""
        return True

    def __init__(self, fusion: Fusion, schedule: Schedule) -> None:
        """Makes every choice through `schedule`, and writes no IR."""
        self.fusion = fusion

    @property
    def anchor(self) -> Node:
        assert self.fusion.anchor is not None
        return self.fusion.anchor

    @staticmethod
    def sharing_launch(union: Fusion, kernels: Sequence[Kernel]) -> Kernel:
        """One kernel for the union of the independent fusions of `kernels`."""
        raise NotImplementedError

    def define(self, host: HostBuilder) -> None:
        """Writes its code, once, before the first launch."""

    def launch(self, host: HostBuilder, fusion: Fusion, outputs: Sequence[SizedBuffer]) -> ir.Operation:
        """Writes the host ops that compute `fusion` into `outputs`, and gives the last."""
        raise NotImplementedError
