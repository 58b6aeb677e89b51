"""devir, with its defaults."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

from harness import BUILD
from harness.engines.base import Call, Engine
from harness.saved import bind_devir
from harness.workloads import MAX_LENGTH, Arrays


class Devir(Engine):
    title, packages = "devir", ("devir", "torch-mlir", "llvmlite")
    kinds = ("small", "model", "generation")

    @functools.cached_property
    def program(self) -> Any:
        import devir

        options = {
            "threads": self.threads,
            "quantize": None if self.precision == "float32" else self.precision,
        }
        if self.workload.kind == "generation":
            return devir.compile_generator(self.model, max_length=MAX_LENGTH, **options)
        return devir.compile(self.model, self.workload.examples(), dynamic_shapes=self.shapes(), **options)

    def shapes(self) -> Any:
        return None

    def bind(self, arrays: Arrays) -> Call:
        return bind_devir(self.program, arrays)

    def file(self) -> Path:
        path = BUILD / "programs" / f"{self.workload.name}-{self.precision}" / "model.devir"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.program.save(path)
        return path

    def generate(self, prompt: np.ndarray, count: int) -> None:
        tokens = self.program.generate(prompt[None], max_new_tokens=count, do_sample=False, eos_token_id=[])
        assert tokens.shape == (1, len(prompt) + count)

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        # Each call finds all but its last token in the cache.
        outputs = (self.program.generate(tokens[None, : end + 1], **options) for end in range(len(tokens)))
        return np.concatenate([output.logits[0] for output in outputs])


class SymbolicDevir(Devir):
    title = "devir, symbolic sizes"

    def shapes(self) -> Any:
        from torch.export import Dim

        sizes = {axis: Dim(f"size{axis}", min=1, max=512) for axis in self.workload.varying}
        shapes = (sizes,) * len(self.workload.make_inputs())
        # The wrappers in models.py take their inputs as one tuple.
        is_variadic = self.model.forward.__code__.co_argcount == 1
        return (shapes,) if is_variadic else shapes
