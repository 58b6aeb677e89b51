"""PyTorch's own engines. Eager's results are the ones that the others must give."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np

from harness.engines.base import Call, Engine
from harness.workloads import Arrays


class Eager(Engine):
    title, packages = "eager", ("torch", "transformers")

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        import torch

        torch.set_num_threads(self.threads)
        return torch.inference_mode()

    @functools.cached_property
    def function(self) -> Any:
        if self.workload.kind == "generation":
            return functools.partial(self.model.generate, max_new_tokens=1, do_sample=False)
        return self.model

    def bind(self, arrays: Arrays) -> Call:
        import torch

        return functools.partial(self.function, *map(torch.from_numpy, arrays))

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        import torch

        return self.model(torch.from_numpy(tokens)[None]).logits[0].numpy()


class Inductor(Eager):
    title = "Inductor"

    @functools.cached_property
    def function(self) -> Any:
        import torch
        import torch._inductor.config

        torch.compiler.reset()
        torch._inductor.config.freezing = True
        return torch.compile(self.model, dynamic=False, fullgraph=True)
