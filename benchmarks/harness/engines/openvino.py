"""OpenVINO, in float32, bf16 and int8."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

from harness.engines.base import Call, Exporting
from harness.workloads import Arrays

# OpenVINO and NNCF send no telemetry if they cannot import this.
sys.modules["openvino_telemetry"] = None

# Left alone, it computes in bf16 on a CPU that has it. It may do so between the layers that are in int8.
_HINTS = {"float32": "f32", "bf16": "bf16"}


class OpenVino(Exporting):
    title, packages, suffix = "OpenVINO", ("openvino", "nncf"), "xml"

    def export(self, path: Path) -> None:
        import openvino
        import torch

        model = openvino.convert_model(torch.export.export(self.model, self.workload.examples()))
        model.reshape({number: list(array.shape) for number, array in enumerate(self.workload.make_inputs())})
        openvino.save_model(model, path, compress_to_fp16=False)

    def narrow(self, float32: Path, path: Path) -> None:
        import nncf
        import openvino

        model = openvino.Core().read_model(float32)
        if self.precision == "int8":
            kind = nncf.ModelType.TRANSFORMER if self.workload.is_transformer else None
            model = nncf.quantize(model, nncf.Dataset(self.workload.task.calibration()), model_type=kind)
        openvino.save_model(model, path, compress_to_fp16=self.precision == "bf16")

    @functools.cached_property
    def request(self) -> Any:
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self.threads}
        if self.precision in _HINTS:
            settings["INFERENCE_PRECISION_HINT"] = _HINTS[self.precision]
        return openvino.compile_model(self.file(), "CPU", settings).create_infer_request()

    def bind(self, arrays: Arrays) -> Call:
        infer = functools.partial(self.request.infer, arrays, share_inputs=True, share_outputs=True)
        return lambda: infer()[0]
