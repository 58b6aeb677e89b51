"""ONNX Runtime, in float32 and int8."""

from __future__ import annotations

import functools
import types
from pathlib import Path
from typing import Any

from harness.engines.base import Call, Exporting
from harness.saved import bind_onnx, open_onnx
from harness.workloads import Arrays


class OnnxRuntime(Exporting):
    title, packages, suffix = "ONNX Runtime", ("onnxruntime", "onnxscript"), "onnx"

    def export(self, path: Path) -> None:
        import torch

        torch.onnx.export(self.model, self.workload.examples(), path, dynamo=True, optimize=True)

    def narrow(self, float32: Path, path: Path) -> None:
        """As its manual advises: dynamic quantization for transformers, and static for convolutions."""
        import onnx
        from onnxruntime import quantization

        model = onnx.load(float32)
        # The quantizer transposes some weights, and then trips over their recorded shapes.
        del model.graph.value_info[:]
        if self.workload.is_transformer:
            products = ["MatMul", "Gemm", "Gather"]
            quantization.quantize_dynamic(model, path, products, per_channel=True)
            return
        names = [each.name for each in model.graph.input]
        feeds = (dict(zip(names, arrays, strict=True)) for arrays in self.workload.task.calibration())
        reader = types.SimpleNamespace(get_next=lambda: next(feeds, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, path, reader, per_channel=True, activation_type=unsigned)

    @functools.cached_property
    def session(self) -> Any:
        return open_onnx(str(self.file()), self.threads)

    def bind(self, arrays: Arrays) -> Call:
        return bind_onnx(self.session, arrays)
