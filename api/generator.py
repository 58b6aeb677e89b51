"""`devir.compile_generator`."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from devir.compiler import compile
from devir.dialect.function.signature import Signature
from devir.dialect.mlir import func, ir
from devir.dialect.module import Module
from devir.lowering.framework.passes import Pass
from devir.progress import announce
from devir.runtime.errors import ArgumentError
from devir.runtime.generation.generator import Generator
from devir.runtime.loading import generator_of

_OPTIONS = [
    name
    for name in inspect.signature(compile).parameters
    if name not in ("model", "args", "kwargs", "dynamic_shapes", "entries")
]


def compile_generator(
    model: Any, max_length: int | None = None, max_batch: int = 1, **options: Any
) -> Generator:
    """Compile a Hugging Face language model into a program whose `generate` is called as the model's is.

    Args:
        model: A decoder or an encoder-decoder from transformers. It is left as it is.
        max_length: The most tokens in a sequence, with its prompt. The default is 2048, or the model's own
            limit if that is less.
        max_batch: The most sequences in one call.
        options: Those of `devir.compile`, such as `device`, `memory_budget` and `quantize`.
    """
    for name, value, least in (
        ("max_length", 2 if max_length is None else max_length, 2),
        ("max_batch", max_batch, 1),
    ):
        if type(value) is not int or value < least:
            raise ArgumentError(f"{name}={value!r} is not valid; give an integer of {least} or more")
    if unknown := options.keys() - _OPTIONS:
        raise ArgumentError(
            f"compile_generator has no option '{min(unknown)}'; "
            f"it takes max_length, max_batch, {', '.join(_OPTIONS)}"
        )
    if "transformers" not in sys.modules:
        raise ArgumentError(
            f"cannot make a generator of a {type(model).__name__}; give a model from transformers"
        )
    from devir.frontend.generation.prepare import prepare

    announce("trying the model")
    copy, entries, settings = prepare(model, max_length, max_batch)
    if model.device.type != "cpu" and options.get("device") is None:
        options["device"] = str(model.device)
    options["passes"] = [_AddStep(), options.get("passes")]
    return generator_of(compile(copy, entries=entries, **options)._contents(), settings)


class _AddStep(Pass):
    """Adds the entry `step`, which is `prefill` for one token. Copying is faster than tracing again."""

    name = "add-step"

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        if function.name.value != "prefill":
            return
        step = function.operation.clone(ir.InsertionPoint(function)).opview
        step.attributes["sym_name"] = ir.StringAttr.get("step")
        signature = Signature.read(step)
        count = signature.types[0].shape[1]
        signature.types = [
            each.with_shape(1 if size == count else size for size in each.shape) for each in signature.types
        ]
        signature.write(step)
        module.conventions["step"] = module.conventions["prefill"]
