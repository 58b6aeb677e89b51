"""How each engine is set up and called. An engine's packages are imported only in its own process."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import BUILD, ROOT, decoding
from harness.workloads import Arrays, Workload

Call = Callable[[], Any]
# Gives the call that runs a prepared model on these arrays. Converting them is not part of that call.
Bind = Callable[[Arrays], Call]


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


class Engine:
    title: str
    packages: tuple[str, ...]

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def prepare(self, workload: Workload) -> Bind:
        raise NotImplementedError

    def decoder(self, workload: Workload) -> decoding.Decoder:
        return decoding.stepping(self.prepare(workload))

    def call(self, workload: Workload) -> Call:
        if workload.kind == "decoding":
            return decoding.generating(self.decoder(workload))
        return self.prepare(workload)(workload.inputs())


class Devir(Engine):
    title, packages = "devir", ("devir", "torch-mlir", "llvmlite")

    def compile(self, workload: Workload, model: Any, dynamic_shapes: Any = None) -> Any:
        import devir

        return devir.compile(model, workload.examples(), dynamic_shapes=dynamic_shapes, threads=self.threads)

    def prepare(self, workload: Workload) -> Bind:
        program = self.compile(workload, workload.model())
        return lambda arrays: functools.partial(program, *arrays)

    def decoder(self, workload: Workload) -> decoding.Decoder:
        """The example's decoder, whose cache is the program's state."""
        example = runpy.run_path(str(ROOT / "examples" / "generate.py"))
        decoder = example["Decoder"](example["load"](decoding.MODEL), decoding.CAPACITY, threads=self.threads)
        return lambda token, position: decoder.logits([token], position)[None, None]


class SymbolicDevir(Devir):
    title = "devir, symbolic sizes"

    def prepare(self, workload: Workload) -> Bind:
        from torch.export import Dim

        model, examples = workload.model(), workload.examples()
        sizes = {axis: Dim(f"size{axis}", min=1, max=512) for axis in workload.varying}
        shapes = (sizes,) * len(examples)
        # The wrappers in models.py take their inputs as one tuple.
        is_variadic = model.forward.__code__.co_argcount == 1
        program = self.compile(workload, model, (shapes,) if is_variadic else shapes)
        return lambda arrays: functools.partial(program, *arrays)


class Eager(Engine):
    title, packages = "eager", ("torch", "transformers")

    def compile(self, workload: Workload, model: Any) -> Any:
        return model

    def prepare(self, workload: Workload) -> Bind:
        import torch

        torch.set_num_threads(self.threads)
        function = self.compile(workload, workload.model())
        return lambda arrays: functools.partial(function, *map(torch.from_numpy, arrays))


class Inductor(Eager):
    title = "Inductor"

    def compile(self, workload: Workload, model: Any) -> Any:
        import torch
        import torch._inductor.config

        torch.compiler.reset()
        torch._inductor.config.freezing = True
        return torch.compile(model, dynamic=False, fullgraph=True)


class Exporting(Engine):
    """An engine that runs a file, which is kept between runs."""

    suffix: str

    def export(self, model: Any, examples: tuple[Any, ...], path: Path) -> None:
        raise NotImplementedError

    def exported(self, workload: Workload) -> Path:
        versions = [version(package) for package in (*self.packages, *Eager.packages)]
        shapes = [array.shape for array in workload.make_inputs()]
        key = hashlib.sha256(repr((versions, workload.recipe, shapes)).encode()).hexdigest()[:12]
        path = BUILD / "exports" / f"{workload.name}-{key}" / f"model.{self.suffix}"
        if not path.exists():
            path.parent.parent.mkdir(parents=True, exist_ok=True)
            # An export may be several files, and an interrupted one must not be taken for whole.
            with tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
                self.export(workload.model(), workload.examples(), Path(scratch, path.name))
                os.rename(scratch, path.parent)
        return path


class OnnxRuntime(Exporting):
    title, packages, suffix = "ONNX Runtime", ("onnxruntime", "onnxscript"), "onnx"

    def export(self, model: Any, examples: tuple[Any, ...], path: Path) -> None:
        import torch

        torch.onnx.export(model, examples, path, dynamo=True, optimize=True)

    def prepare(self, workload: Workload) -> Bind:
        from harness.saved import open_onnx

        return open_onnx(str(self.exported(workload)), self.threads)


class ExecuTorch(Exporting):
    title, packages, suffix = "ExecuTorch", ("executorch",), "pte"

    def export(self, model: Any, examples: tuple[Any, ...], path: Path) -> None:
        import torch
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        program = torch.export.export(model, examples)
        lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        path.write_bytes(lowered.to_executorch().buffer)

    def prepare(self, workload: Workload) -> Bind:
        import torch
        from executorch.extension.pybindings import portable_lib
        from executorch.runtime import Runtime

        portable_lib._unsafe_reset_threadpool(self.threads)
        method = Runtime.get().load_program(self.exported(workload)).load_method("forward")
        return lambda arrays: functools.partial(method.execute, list(map(torch.from_numpy, arrays)))


class Iree(Exporting):
    title, packages, suffix = "IREE", ("iree-base-runtime", "iree-base-compiler", "iree-turbine"), "vmfb"

    def export(self, model: Any, examples: tuple[Any, ...], path: Path) -> None:
        from iree.turbine import aot

        exported = aot.export(model, args=examples)
        exported.session.set_flags("--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3")
        exported.compile(save_to=path, target_backends=("llvm-cpu",))

    def prepare(self, workload: Workload) -> Bind:
        import iree.runtime

        iree.runtime.flags.parse_flags(f"--task_topology_group_count={self.threads}")
        main = iree.runtime.load_vm_flatbuffer_file(str(self.exported(workload)), driver="local-task").main
        return lambda arrays: functools.partial(main, *arrays)


ENGINES: dict[str, type[Engine]] = {
    "devir": Devir,
    "eager": Eager,
    "inductor": Inductor,
    "onnxruntime": OnnxRuntime,
    "executorch": ExecuTorch,
    "iree": Iree,
    "symbolic": SymbolicDevir,
}
# The targets are set against the fastest of these.
PEERS = ("eager", "inductor", "onnxruntime")
OPTIONAL = ("executorch", "iree")
