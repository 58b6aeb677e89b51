"""What the harness asks of an engine."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from harness import BUILD
from harness.workloads import Arrays, Workload

Call = Callable[[], Any]


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@dataclass
class Engine:
    """It runs one workload, which it prepares when that is first needed."""

    workload: Workload
    precision: str
    threads: int

    title: ClassVar[str]
    packages: ClassVar[tuple[str, ...]]
    kinds: ClassVar[tuple[str, ...]] = ("small", "model")

    @functools.cached_property
    def model(self) -> Any:
        return self.workload.model()

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to prepare and to call."""
        return contextlib.nullcontext()

    def bind(self, arrays: Arrays) -> Call:
        """The call that runs the model on `arrays`. Converting them is not part of that call."""
        raise NotImplementedError

    def file(self) -> Path:
        """What an application would ship. Nothing else is in its folder."""
        raise NotImplementedError

    def generate(self, prompt: np.ndarray, count: int) -> None:
        """Generate `count` tokens greedily, whichever they are."""
        raise NotImplementedError

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """Those that follow each of `tokens`, which are fed one at a time."""
        raise NotImplementedError


class Exporting(Engine):
    """An engine that runs a file, which is kept between runs."""

    suffix: ClassVar[str]

    def export(self, path: Path) -> None:
        raise NotImplementedError

    def narrow(self, float32: Path, path: Path) -> None:
        """Write the model in the file `float32` at this engine's precision."""
        raise NotImplementedError

    def file(self) -> Path:
        float32 = self._kept(self.workload.name, self.export)
        if self.precision == "float32":
            return float32
        return self._kept(f"{self.workload.name}-{self.precision}", lambda path: self.narrow(float32, path))

    def _kept(self, name: str, write: Callable[[Path], None]) -> Path:
        versions = [version(package) for package in (*self.packages, "torch", "transformers")]
        shapes = [array.shape for array in self.workload.make_inputs()]
        key = hashlib.sha256(repr((versions, self.workload.recipe, shapes)).encode()).hexdigest()[:12]
        path = BUILD / "exports" / f"{name}-{key}" / f"model.{self.suffix}"
        if not path.exists():
            path.parent.parent.mkdir(parents=True, exist_ok=True)
            # An export may be several files, and an interrupted one must not be taken for whole.
            with tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
                write(Path(scratch, path.name))
                # Another precision's process may have finished the same export first.
                if not path.exists():
                    os.rename(scratch, path.parent)
        return path
