import json

import numpy as np
import pytest

import devir
from devir.dialect.builders.builder import Builder, ModuleBuilder
from devir.dialect.diagnostics import CompileError, Position, make_location
from devir.dialect.mlir import ir
from devir.dialect.types import TensorType
from devir.lowering.placement_phase import placement_passes
from devir.runtime.device import CPU
from devir.runtime.dtypes import DType

from support.placed_programs import after, copies, placed


class Model:
    """Writes IR as the PyTorch front end does when it is given `device` or `device_map`."""

    def __init__(self, *modules):
        self.builder, self.modules = ModuleBuilder(), modules
        self.x = self.builder.argument("x", TensorType((2, 16), DType.float32, CPU))

    def at(self, path, line=1):
        with self.builder.module.editing():
            self.builder.location = make_location(Position("model.py", line), path)

    def weight(self, path):
        self.at(path)
        return self.builder.constant(np.eye(16, dtype="float32"), f"{path}.weight")

    def linear(self, path, x, weight=None, line=1):
        weight = self.weight(path) if weight is None else weight
        self.at(path, line)
        return x @ weight

    def place(self, result, **options):
        self.at("")
        module = self.builder.returning([result.to("cpu")])
        with module.editing():
            paths = ir.ArrayAttr.get([ir.StringAttr.get(path) for path in self.modules])
            module.entry().attributes["devir.modules"] = paths
        return after(module, placement_passes(**options))


def stack(*paths, **options):
    model = Model(*paths, "unused")
    x = model.x
    for path in paths:
        x = model.linear(path, x)
    return model.place(x, **options)


def test_device_moves_the_computation_and_leaves_inputs_and_outputs():
    with devir.default_device("cuda:3"):
        module = stack("a", "b", device="cuda", copies="error")
    assert placed(module, "weight") == placed(module, "matmul") == [("a", "cuda:3"), ("b", "cuda:3")]
    assert copies(module) == [("cpu", "cuda:3"), ("cuda:3", "cpu")]


def test_the_longest_prefix_of_whole_components_wins():
    paths = ("embed", "layer.1.fc", "layer.10.fc", "layer.2")
    device_map = {"layer": "cuda:0", "layer.1": 1, "": "cpu", "unused": "cuda:5"}
    module = stack(*paths, device_map=device_map, copies="error")
    assert placed(module, "matmul") == list(zip(paths, ["cpu", "cuda:1", "cuda:0", "cuda:0"], strict=True))
    assert len(copies(module)) == 3


def test_what_the_map_leaves_out_goes_to_device_or_is_chosen():
    device_map = {"a": "cuda:1", "c": "cuda:1"}
    assert placed(stack("a", "b", "c", device_map=device_map, device="cpu"), "matmul")[1] == ("b", "cpu")
    assert placed(stack("a", "b", "c", device_map=device_map, copies="error"), "matmul")[1] == ("b", "cuda:1")


def test_a_tied_weight_is_on_each_device_that_uses_it():
    model = Model("embed", "head")
    tied = model.weight("embed")
    result = model.linear("head", model.linear("embed", model.x, tied), tied)
    module = model.place(result, device_map={"embed": "cpu", "head": "cuda:0"}, copies="error")
    assert [device for _, device in placed(module, "weight")] == ["cpu", "cuda:0"]
    assert copies(module) == [("cpu", "cuda:0"), ("cuda:0", "cpu")]
    assert list(module.weights) == ["embed.weight"]


def test_a_parent_that_uses_a_pinned_weight_runs_beside_it():
    model = Model("table")
    module = model.place(model.linear("", model.x, model.weight("table")), device_map={"table": "cuda:0"})
    assert placed(module, "weight") == [("table", "cuda:0")]


@pytest.mark.parametrize("options", [{"device": "cuda:0"}, {"device_map": {"a": "cuda:0"}}])
def test_an_explicit_move_wins(options):
    model = Model("a")
    result = (model.linear("a", model.x).to("cuda:1") * 2).tanh()
    module = model.place(result, copies="error", **options)
    assert placed(module, "tanh") == [("a", "cuda:1")]
    assert copies(module) == [("cpu", "cuda:0"), ("cuda:0", "cuda:1"), ("cuda:1", "cpu")]


def test_a_moved_tensor_may_enter_another_entry_of_the_map():
    model = Model("a")
    result = model.linear("a", model.x.to("cuda:0"))
    assert copies(model.place(result, device_map={"a": 1}, copies="error"))[0] == ("cpu", "cuda:1")


def test_every_mismatch_is_reported_with_its_causes():
    model = Model("a", "b")
    model.at("", 10)
    moved = model.x.to("cpu")
    model.at("", 11)
    moved = moved.tanh()
    result = model.linear("a", moved, line=20) + model.linear("b", moved, line=30)
    with pytest.raises(CompileError) as caught:
        model.place(result, device="cuda", copies="error")
    first, second = caught.value.diagnostics
    assert (first.position.line, second.position.line) == (20, 30)
    assert 'op in a runs on cuda:0, but operand 0 is on cpu; move it with .to("cuda:0")' in first.message
    assert [(note.position.line, note.message) for note in first.notes] == [
        (10, "operand 0 is on cpu because of this copy"),
        (1, "operand 1 is on cuda:0 because of device='cuda:0'"),
    ]


@pytest.mark.parametrize("options", [{}, {"device": "cuda:0"}])
def test_a_host_scalar_is_no_mismatch_and_goes_by_value(options):
    b = Builder()
    x, y = b.input("x", (4,), device="cuda:0"), b.input("y", (4,), device="cpu")
    module = b.finish((x * y.to("cpu").sum()).to("cuda:0"))
    module = after(module, placement_passes(copies="error", **options))
    assert copies(module) == [("cpu", "cuda:0")] and "devir.by_value" in str(module)


def product(size):
    b = Builder()
    x = b.input("x", (size, size))
    return b.finish(x @ x)


@pytest.mark.parametrize(
    ("size", "devices", "device"),
    [
        (8, ["cpu", "cuda:0"], "cpu"),
        (2048, ["cpu", "cuda:0"], "cuda:0"),
        (2048, None, "cpu"),
        (8, [1], "cuda:1"),
    ],
)
def test_auto_takes_the_fastest_candidate(size, devices, device):
    assert placed(after(product(size), placement_passes("auto", devices=devices)), "matmul") == [("", device)]


def test_calibration_changes_the_choice(tmp_path):
    path = tmp_path / "machine.json"
    figures = {"cuda:1": {"operations_per_second": 1e14}, "cuda": {"operations_per_second": 1e9}}
    path.write_text(json.dumps(figures))
    for devices, device in (["cpu", "cuda:0"], "cpu"), (["cpu", "cuda:0", "cuda:1"], "cuda:1"):
        passes = placement_passes("auto", devices=devices, calibration=path)
        assert placed(after(product(2048), passes), "matmul") == [("", device)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("{", "Expecting"),
        ("[]", "must map devices to figures"),
        ('{"tpu": {}}', "unknown device 'tpu'"),
        ('{"cpu": {"speed": 1}}', "no figure 'speed'"),
        ('{"cpu": {"operations_per_second": 0}}', "use a number from 1"),
        ('{"cpu": {"copy_seconds": NaN}}', "use a number from 0"),
    ],
)
def test_a_bad_calibration_file_is_refused(tmp_path, text, message):
    path = tmp_path / "machine.json"
    if text is not None:
        path.write_text(text)
    with pytest.raises(devir.Error, match=f"machine.json.*{message}"):
        after(product(8), placement_passes("auto", calibration=path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"copies": "warn"}, "use 'insert' or 'error'"),
        ({"device": "gpu"}, "device: unknown device 'gpu'"),
        ({"device": 128}, "from 0 to 127"),
        ({"device": "auto", "devices": ["npu"]}, "devices: unknown device 'npu'"),
        ({"device_map": "auto"}, "use device='auto'"),
        ({"device_map": {0: "cpu"}}, "dict from submodule paths"),
        ({"device_map": {"encoder": "disk"}}, r"device_map\['encoder'\]: unknown device 'disk'"),
        ({"device_map": {"encoder.layers.0": "cpu"}}, "did you mean 'encoder.layer.0'"),
        ({"device_map": {"layer": "cpu"}}, "did you mean 'encoder.layer'"),
        ({"device_map": {"enc": "cpu", "unusd": "cpu"}}, "'encoder'.\n.*'unused'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(devir.Error, match=message):
        stack("encoder.layer.0", **options)


def test_open_arguments_and_results_take_the_default_device():
    with devir.default_device("cuda:2"):
        module = after(product(8), placement_passes())
    assert placed(module, "matmul") == [("", "cuda:2")] and not copies(module)


def test_a_round_trip_draws_no_op_to_its_device():
    b = Builder()
    x = b.input("x", (4,))
    module = b.finish(x.to("cuda").to("cpu"), x.tanh().to("cuda").to("cpu"))
    assert copies(after(module, placement_passes())) == []


@pytest.mark.parametrize("device", [None, "auto", "cuda:0"])
def test_a_request_does_not_excuse_a_stated_mismatch(device):
    b = Builder()
    x, y = b.input("x", (4,), device="cuda:0"), b.input("y", (4,), device="cpu")
    with b.on("cuda:0"):
        module = b.finish(x + y)
    with pytest.raises(CompileError, match="operand 1 is on cpu because of argument 'y'"):
        after(module, placement_passes(device, copies="error"))
