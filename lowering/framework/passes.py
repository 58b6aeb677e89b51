"""How a pass is declared."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
from collections.abc import Sequence
from typing import ClassVar, dataclass_transform

from devir.dialect.mlir import func
from devir.dialect.module import Module

_PASSES: dict[str, type[Pass]] = {}


@dataclass_transform(frozen_default=True)
class Pass:
    """A frozen dataclass whose fields are its command-line options, and whose doc is its reference entry.

    It runs inside `Module.editing`, and reports a problem by raising `CompileError`.
    """

    name: ClassVar[str]
    # Whether its flag and its output are kept from one release to the next.
    stable: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        if name:
            cls.name = name
            _PASSES[name] = cls

    def run(self, module: Module) -> None:
        for function in module.functions():
            self.run_on(function, module)

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        raise NotImplementedError


class Pipeline(Pass):
    """A name for a sequence of passes. Printing, timing and verifying see each of them in its place."""

    def passes(self, module: Module) -> Sequence[Pass]:
        raise NotImplementedError


def all_passes() -> dict[str, type[Pass]]:
    package = importlib.import_module("devir.lowering.passes")
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(found.name)
    importlib.import_module("devir.lowering.pipeline")  # It declares --lower.
    return dict(sorted(_PASSES.items()))
