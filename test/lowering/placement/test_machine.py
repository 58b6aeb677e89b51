"""What placement does with the machine: its GPUs, its measured figures, and its streams."""

import dataclasses
import json

import numpy as np
import pytest

import devir
from devir import calibration
from devir.cli import main
from devir.dialect.builders.builder import Builder
from devir.lowering.placement.flow import sites_of
from devir.lowering.placement.solver.cost_model import Figures
from devir.lowering.placement.solver.workload import Workload
from devir.runtime import plan
from devir.runtime.device import CPU, Device


def square(side):
    b = Builder()
    x = b.input("x", (side, side), device="cpu")
    return b.finish(x @ x)


def chosen(side):
    report = devir.compile(square(side), device="auto").explain()
    return [device for device, usage in report.devices.items() if usage.kernels]


def test_auto_considers_the_visible_gpus():
    with devir.emulate_cuda(2):
        assert (chosen(4), chosen(1024)) == (["cpu"], ["cuda:0"])
        with devir.default_device("cuda:1"):
            assert chosen(1024) == ["cuda:1"]


def test_calibration_is_stored_and_used_but_never_from_an_emulator(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DEVIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "_CPU_SIDE", 64)
    earlier = {"cuda:0": {"launch_seconds": 100}}
    (tmp_path / "calibration.json").write_text(json.dumps(earlier))
    with devir.emulate_cuda(2):
        assert main(["devices", "--calibrate"]) == 0
        assert chosen(1024) == ["cuda:1"]
    stored = json.loads((tmp_path / "calibration.json").read_text())
    assert stored.pop("cpu").keys() == {"launch_seconds", "operations_per_second", "memory_bytes_per_second"}
    assert stored == earlier and "were not measured" in capsys.readouterr().out


def test_every_figure_of_a_gpu_can_be_measured():
    with devir.emulate_cuda(1):
        figures = Figures(**calibration.measure(Device.of("cuda:0"), CPU, side=8))
    assert all(0 <= figure < np.inf for figure in dataclasses.astuple(figures))


@pytest.mark.parametrize(
    ("compute", "operations"),
    [
        (lambda b, x: x.convolution(b.input("w", (5, 4, 3))), 2 * (2 * 5 * 6) * (4 * 3)),
        (lambda b, x: x.scatter([b.input("i", (3,), "int64")], b.input("u", (2, 3, 8)), dim=1), 64 + 48),
        (lambda b, x: x.scan(2), 64 * 16),
        (lambda b, x: x.argsort(2), 64 * 3 * 16),
    ],
)
def test_the_work_of_an_op(compute, operations):
    b = Builder()
    module = b.finish(compute(b, b.input("x", (2, 4, 8))))
    with module.editing():
        sites = sites_of(module.entry())
        assert Workload(module.entry(), sites).work(sites[-1]).operations == operations


def test_uploads_start_early_and_downloads_are_awaited_late():
    b = Builder()
    x = b.input("x", (8, 8), device="cpu")
    with b.on("cpu"):
        before = x @ x
    with b.on("cuda:0"):
        downloaded = (-x).to("cpu")
    with b.on("cpu"):
        total = (before @ before @ before) @ downloaded
    program = devir.compile(b.finish(total))
    steps = program.plan.steps
    upload, download = (
        at
        for at, step in enumerate(steps)
        if isinstance(step, plan.Copy) and step.source_device != step.target_device
    )
    (wait,) = (
        at for at, step in enumerate(steps) if isinstance(step, plan.Wait) and step.stream.device == CPU
    )
    products = [at for at, step in enumerate(steps) if "matmul" in getattr(step, "kernel", "")]
    assert upload < products[0] < download < products[1] < products[2] < wait < products[3]
    with devir.emulate_cuda(1):
        np.testing.assert_array_equal(program(2 * np.eye(8, dtype="float32")), -128 * np.eye(8))
