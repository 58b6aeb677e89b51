"""Ops, patterns, passes and import rules that are declared outside the package."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import devir
from devir import ext
from devir.dialect.definition.op import OPS
from devir.ext.element import FUNCTIONS
from devir.lowering.framework import passes
from devir.opt import main

from support.programs import run
from support.saved_programs import python
from support.upstream import upstream_program

EXAMPLE = Path(__file__).parents[2] / "examples" / "extension"
X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def forget_declarations(monkeypatch):
    passes.all_passes()
    ops, modules = dict(OPS), set(sys.modules)
    monkeypatch.setattr(passes, "_PASSES", dict(passes._PASSES))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    OPS.clear()
    OPS.update(ops)
    for name in {"bias_silu", "plugin"} - modules:
        sys.modules.pop(name, None)


def module_of(function, device=None):
    b = devir.Builder()
    x = b.input("x", ("n", 4), device=device)
    with b.on(device):
        return b.finish(function(x).to("cpu"))


def test_the_example_runs_on_both_device_types(capsys):
    sys.path.append(str(EXAMPLE))
    runpy.run_path(str(EXAMPLE / "run.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count('"acme.bias_silu"') == 2 and "devir.sigmoid" not in printed
    assert printed.count("It agrees with PyTorch") == 2


def declare_rms_norm(decomposition=lambda x, eps: x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()):
    class RmsNorm(ext.Composite, name="mine.rms_norm"):
        eps: float = 1e-6

        def infer(self, need, x):
            if not x.dtype.is_float:
                raise ext.Invalid("needs floats")
            return x

        def reference(self, result, x):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps)

        def decompose(self, x):
            return decomposition(x, self.eps)

    return RmsNorm


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_composite_op_reads_back_and_runs(device):
    op = declare_rms_norm()(eps=0.5)
    text = str(module_of(op, device))
    assert '"mine.rms_norm"(%arg0) {eps = 5.000000e-01' in text
    with devir.emulate_cuda(count=1):
        (result,) = run(devir.compile(text), X)
    np.testing.assert_allclose(result, op.reference(None, X), rtol=1e-6)
    with pytest.raises(devir.CompileError, match=r"'mine\.rms_norm' op needs floats"):
        devir.compile(text.replace("f32", "i32"))


def test_ops_of_a_plugin_convert_to_linalg_and_run_without_it_once_saved(tmp_path):
    class Halve(ext.Pointwise, name="mine.halve"):
        formula = element = staticmethod(lambda x: x / 2)

    norm = declare_rms_norm()()
    module, expected = module_of(lambda x: norm(Halve()(x))), norm.reference(None, X / 2)
    np.testing.assert_allclose(upstream_program(module)(X)[0], expected, rtol=1e-6)
    devir.compile(module).save(tmp_path / "p.devir")
    code = f"""import devir, numpy
print(devir.load({str(tmp_path / "p.devir")!r})(numpy.float32({X.tolist()})).tolist())"""
    np.testing.assert_allclose(json.loads(python(code)), expected, rtol=1e-6)


def test_a_decomposition_must_have_the_inferred_shape():
    op = declare_rms_norm(lambda x, eps: x.sum(-1))()
    with pytest.raises(devir.CompileError, match=r"gives <float32\[n\].* in place of a float32\[n, 4\]"):
        devir.compile(module_of(op))


def test_an_op_may_be_declared_again_as_in_a_notebook():
    for count in (1, 2):

        class Total(ext.Pointwise, name="mine.total"):
            arity = count

            def formula(self, *inputs):
                return sum(inputs[1:], inputs[0]) + count  # noqa: B023

            element = formula

        module = module_of(lambda x: Total()(*[x] * count))  # noqa: B023
        np.testing.assert_array_equal(devir.compile(module)(X), X * count + count)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_all_that_element_code_is_promised(device):
    class Everything(ext.Pointwise, name="mine.everything"):
        function: str

        def formula(self, x):
            raise AssertionError("nothing here is constant")

        def element(self, x):
            is_odd = (x.cast("int32") & 1 ^ 0 | 0) == 1
            y = (is_odd & ~(x != x) & (x >= -9) & (x <= 9)).where(2 - x / 8, 1 / (-x - 7).cast("float16"))
            return (y > 9).where(0, y.call(self.function, *[2] * (FUNCTIONS[self.function] - 1)))

    b = devir.Builder()
    x = b.input("x", X.shape)
    with devir.emulate_cuda(count=1):
        results = devir.compile(b.finish(*(Everything(name)(x) for name in FUNCTIONS)), device=device)(X)
    y = torch.from_numpy(np.where(X % 2 == 1, 2 - X / 8, 1 / (-X - 7)))
    for name, result in zip(FUNCTIONS, results, strict=True):
        function = getattr(torch, {"absf": "abs", "powf": "pow", "roundeven": "round"}.get(name, name))
        expected = function(y, *[torch.tensor(2.0)] * (FUNCTIONS[name] - 1))
        np.testing.assert_allclose(result, expected, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda x: x if x > 0 else -x, "branches on an element"),
        (lambda x: x * 0.5, "mixes int32 with 0.5"),
        (lambda x: x + x.cast("int64"), "mixes int32 with int64"),
        (lambda x: x / 2, "divides elements of int32"),
        (lambda x: x.call("exp"), "calls 'exp' on int32"),
        (lambda x: x.call("cbrt"), "calls 'cbrt' with 1 operands; use one of absf"),
        (lambda x: (x > 0).where(1, 2), "an element as a or b"),
    ],
)
def test_element_code_that_would_give_wrong_numbers(code, message):
    op = type("Bad", (ext.Pointwise,), {"formula": abs, "element": staticmethod(code)}, name="mine.bad")
    with pytest.raises(devir.CompileError, match=f"the element code of 'mine.bad' .*{message}"):
        devir.compile(module_of(lambda x: op()(x.cast("int32"))))


def test_an_op_that_is_newer_than_the_builder_is_refused():
    x = devir.Builder().input("x", (4,))

    class Late(ext.Pointwise, name="mine.late"):
        formula = element = abs

    with pytest.raises(devir.CompileError, match="declare the op first"):
        Late()(x)


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("silu", {}, "write 'dialect.op'"),
        ("devir.add", {}, "a dialect of your own"),
        ("math.silu", {}, "a dialect of your own"),
        ("mine.Silu", {}, "in lower case"),
        ("mine.silu", {"element": None}, "lacks the method element"),
        ("mine.silu", {"__annotations__": {"beta": list}}, "'beta' of 'mine.silu' has the type list"),
        ("mine.silu", {"__annotations__": {"arity": int}}, "cannot have an attribute 'arity'"),
    ],
)
def test_bad_declarations(name, body, message):
    before = dict(OPS)
    body = {key: value for key, value in ({"formula": abs, "element": abs} | body).items() if value}
    with pytest.raises(devir.Error, match=message):
        type("Bad", (ext.Pointwise,), body, name=name)
    assert before == OPS


def test_a_pattern_takes_options_and_sees_each_op_once():
    class Scale(ext.Pattern, name="scale-negations"):
        factor: float = 2.0

        def rewrite(self, node):
            return -(node.inputs[0] * self.factor) if node.name == "devir.neg" else None

    module = module_of(lambda x: -x)
    for given, factor in ((Scale, 2), (Scale(3), 3), ("scale-negations{factor=0.5},cse", 0.5)):
        np.testing.assert_array_equal(devir.compile(module, passes=[given])(X), -X * factor)


def replacing(name, replacement):
    class Replace(ext.Pattern):
        def rewrite(self, node):
            return replacement(*node.inputs) if node.name == name else None

    return [Replace]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x: x.sum(0), r"<float32\[4\].* in place of a float32\[n, 4\]"),
        (lambda x: x[:, :2], r"<float32\[n, 2\]"),
        (lambda x: x > 0, "bool in place of float32"),
        (lambda x: True, "True in place of"),
    ],
)
def test_a_pattern_must_keep_the_type(replacement, message):
    with pytest.raises(devir.CompileError, match=f"test_ext.py.*'Replace' gives {message}"):
        devir.compile(module_of(lambda x: -x), passes=replacing("devir.neg", replacement))


@pytest.mark.parametrize("length", ["m", 3])
def test_sizes_that_may_differ_are_checked_in_each_call(length):
    b, x = devir.Builder(), X[:, 0].copy()
    module = b.finish(b.input("y", (length,)).maximum(b.input("x", ("n",))))
    program = devir.compile(module, passes=replacing("devir.maximum", lambda y, x: x))
    np.testing.assert_array_equal(program(-x, x), x)
    with pytest.raises(devir.ArgumentError):
        program(x, x[:2])


def test_a_pattern_sees_attributes_and_no_further_than_its_device():
    seen = {}

    class Look(ext.Pattern):
        def rewrite(self, node):
            seen[node.name] = node.attributes, node.producer() and node.producer().name, node.has_one_use

    devir.to_ir(module_of(lambda x: (y := x.softmax(1)) + y, "cuda:0"), passes=[Look])
    assert seen == {
        "devir.softmax": ({"dim": 1}, None, False),
        "devir.add": ({}, "devir.softmax", True),
        "devir.copy": ({}, None, True),
    }


def test_a_pattern_sees_constants():
    seen = []

    class Look(ext.Pattern):
        def rewrite(self, node):
            if len(node.inputs) == 2:
                seen.append((node.constant(0), node.constant(1)))

    devir.to_ir(module_of(lambda x: (3 - x).mul_tensor(0.5)), passes=[Look])
    assert seen == [(3, None), (None, 0.5)]


def test_a_pass_cannot_take_the_name_of_one_of_devirs():
    with pytest.raises(devir.Error, match="devir has a pass named 'fuse'"):
        type("Fuse", (ext.Pass,), {}, name="fuse")


def test_an_import_rule_gets_every_argument_and_its_result_is_checked():
    @torch.library.custom_op("mine::scaled", mutates_args=())
    def scaled(x: torch.Tensor, factor: float = 2.0) -> tuple[torch.Tensor, torch.Tensor]:
        return x * factor, x.sum(0)

    scaled.register_fake(lambda x, factor=2.0: (torch.empty_like(x), x.sum(0)))
    x = torch.from_numpy(X)
    ext.import_rule("mine::scaled")(lambda x, factor: (x * factor, x.sum(0)))
    torch.testing.assert_close(devir.compile(lambda x: scaled(x), (x,))(x), scaled(x))
    ext.import_rule("mine::scaled")(lambda x, factor: (x, x))
    with pytest.raises(devir.CompileError, match="scaled"):
        devir.compile(lambda x: scaled(x), (x,))
    with pytest.raises(devir.Error, match="write it as 'library::name'"):
        ext.import_rule("scaled")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "plugin.py': there is no such file"),
        ("\n1 / 0", "plugin.py:2': ZeroDivisionError"),
        ("def", "SyntaxError"),
    ],
)
def test_a_plugin_that_does_not_load(tmp_path, capfd, text, message):
    if text:
        (tmp_path / "plugin.py").write_text(text)
    assert main(["--load-pass-plugin", str(tmp_path / "plugin.py")]) == 1
    assert message in capfd.readouterr().err


def test_a_plugins_passes_are_listed_and_may_come_before_it(capfd):
    plugin = f"--load-pass-plugin={EXAMPLE / 'bias_silu.py'}"
    assert main([str(EXAMPLE / "bias_silu.mlir"), "--fuse-bias-silu", plugin]) == 0
    assert main([plugin, "--list-passes"]) == main([plugin, "--show-dialects"]) == 0
    printed = capfd.readouterr().out
    assert (
        "acme.bias_silu" in printed and "of plugins:\n  --fuse-bias-silu" in printed and ",acme," in printed
    )


def test_an_installed_package_is_loaded_by_its_entry_point(tmp_path):
    record = tmp_path / "acme-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[devir.plugins]\nacme = bias_silu\n")
    code = f"import devir; print(devir.to_ir({str(EXAMPLE / 'bias_silu.mlir')!r}, passes='fuse-bias-silu'))"

    def started(*folders):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    assert "acme.bias_silu" in started(tmp_path, EXAMPLE).stdout
    assert "cannot load the plugin 'bias_silu': ModuleNotFoundError" in started(tmp_path).stderr


@pytest.mark.parametrize(("base", "method"), [(ext.Pattern, "rewrite"), (ext.Pass, "run or run_on")])
def test_a_pass_without_its_method_is_told_so(base, method):
    builder = devir.Builder()
    with pytest.raises(devir.ArgumentError, match=f"'Empty' lacks the method {method}"):
        devir.to_ir(builder.finish(-builder.input("x", (2,))), passes=[type("Empty", (base,), {})])
