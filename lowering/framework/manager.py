"""Runs passes, ours and MLIR's own."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from devir.dialect.diagnostics import CompileError, Diagnostic
from devir.dialect.mlir import PassManager, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass, Pipeline
from devir.runtime import interrupts

# Gives a context manager that surrounds one pass. The first of several hooks is the outermost.
Hook = Callable[[Pass, Module], contextlib.AbstractContextManager[None]]
# Where devir's passes may stand in a pipeline. They run on the whole module in any case.
OUR_ANCHORS = ((), ("func.func",), ("any",))


class Upstream(Pass):
    """One of MLIR's own passes, as in `Upstream("cse")`, on the ops that the path `anchors` leads to."""

    text: str
    anchors: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.text.partition("{")[0])

    @property
    def nested_text(self) -> str:
        return "(".join((*self.anchors, self.text)) + ")" * len(self.anchors)

    def manager(self) -> PassManager:
        """Raises ValueError if MLIR does not know the pass or its options."""
        return PassManager.parse(f"builtin.module({self.nested_text})")

    def run(self, module: Module) -> None:
        manager = self.manager()
        manager.enable_verifier(False)
        manager.run(module.mlir.operation)


def expanded(passes: Iterable[Pass], module: Module) -> Iterator[Pass]:
    """The passes, with each pipeline replaced by those that it has for `module` once its turn comes."""
    for step in passes:
        yield from expanded(step.passes(module), module) if isinstance(step, Pipeline) else [step]


def run_passes(module: Module, passes: Iterable[Pass], hooks: Sequence[Hook] = ()) -> None:
    """Change `module` in place. Nothing is verified unless `verify_each` is among the hooks."""
    with module.editing():
        for step in expanded(passes, module):
            interrupts.poll()
            with contextlib.ExitStack() as stack:
                for hook in hooks:
                    stack.enter_context(hook(step, module))
                step.run(module)


@contextlib.contextmanager
def verify_each(step: Pass, module: Module) -> Iterator[None]:
    """A hook that verifies what each pass leaves."""
    yield
    try:
        module.verify()
    except CompileError as error:
        blame = Diagnostic(None, f"the IR was valid before the pass '{step.name}'", "note")
        raise CompileError(*error.diagnostics, blame) from None


class Verified(Pass):
    """A user's pass, whose result is verified even in `devir.compile`, since later passes rely on that."""

    step: Pass

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.step.name)

    def run(self, module: Module) -> None:
        run_passes(module, [self.step], [verify_each])


@dataclass(frozen=True)
class PrintIR:
    """A hook that hands `show` a title and the module, before and after the passes chosen by name."""

    show: Callable[[str, Module], None]
    before: Callable[[str], bool] = lambda name: False
    after: Callable[[str], bool] = lambda name: True
    # With either or both of these, it shows the IR only after the passes that changed it or that failed.
    only_changed: bool = False
    only_failed: bool = False

    @contextlib.contextmanager
    def __call__(self, step: Pass, module: Module) -> Iterator[None]:
        title = f"{step.name if isinstance(step, Upstream) else type(step).__name__} ({step.name})"
        if self.before(step.name):
            self.show(f"// -----// IR Dump Before {title} //----- //", module)
        is_chosen = self.after(step.name)
        old = module.text() if is_chosen and self.only_changed else None
        try:
            yield
        except (CompileError, ir.MLIRError):
            if is_chosen:
                self.show(f"// -----// IR Dump After {title.replace(' ', ' Failed ')} //----- //", module)
            raise
        if is_chosen and (old != module.text() if self.only_changed else not self.only_failed):
            self.show(f"// -----// IR Dump After {title} //----- //", module)


@dataclass
class Timing:
    """A hook that adds up the seconds spent in each pass. `str` gives the report."""

    seconds: dict[str, float] = field(default_factory=dict)

    def __call__(self, step: Pass, module: Module) -> contextlib.AbstractContextManager[None]:
        return self.measure(step.name)

    @contextlib.contextmanager
    def measure(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        rule = f"==={'-' * 73}==="
        rows = [
            f"  {seconds:8.4f} ({seconds / (total or 1):6.1%})  {name}"
            for name, seconds in (*self.seconds.items(), ("Total", total))
        ]
        head = [rule, "... Execution time report ...".center(len(rule)).rstrip(), rule]
        head += [f"  Total Execution Time: {total:.4f} seconds", "", "  ----Wall Time----  ----Name----"]
        return "\n".join(head + rows)
