import numpy as np
import pytest
import safetensors.numpy

from devir import Builder, cli, opt
from devir.runtime.dtypes import DType

PROGRAM = """
!t = tensor<?x3xf32>
func.func @main(%x: !t, %scale: f64, %y: tensor<f32>) -> (!t, !t) {
  %0 = "devir.mul_tensor"(%x, %scale) : (!t, f64) -> !t
  %1 = "devir.sub"(%0, %y) : (!t, tensor<f32>) -> !t
  return %0, %1 : !t, !t
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.mlir").write_text(PROGRAM)
    np.save("x.npy", X)
    np.save("fortran.npy", np.asfortranarray(X))
    np.save("swapped.npy", X.astype(X.dtype.newbyteorder()))
    np.save("scale.npy", -2.5)
    np.save("wide.npy", X.astype(np.float64))
    np.save("pickled.npy", np.array([{}]))
    np.savez("named.npz", y=np.float32(1), x=X, scale=-2.5)
    np.savez_compressed("ordered.npz", X, -2.5, np.float32(1))
    np.savez("pickled.npz", x=np.array([{}]))
    for name in ("x.npy", "named.npz"):
        (tmp_path / f"cut_{name}").write_bytes((tmp_path / name).read_bytes()[:-5])


def run(line):
    return cli.main(["run", *line.split()])


def check_results():
    with np.load("out.npz") as results:
        np.testing.assert_array_equal(results["arr_0"], X * -2.5, strict=True)
        np.testing.assert_array_equal(results["arr_1"], X * -2.5 - 1, strict=True)


@pytest.mark.parametrize(
    "inputs",
    [
        "x.npy -2.5 1",
        "y=1.0 scale=scale.npy fortran.npy",
        "arg0=swapped.npy -2.5 1",
        "named.npz",
        "ordered.npz",
    ],
)
def test_inputs(inputs):
    assert run(f"p.mlir -o out.npz {inputs}") == 0
    check_results()


@pytest.mark.parametrize("stages", range(1, 5))
def test_ir_from_any_stage(stages):
    passes = [
        "--replace-mul-tensor-with-mul-and-full --resolve-sizes",
        "--resolve-default-device --assign-devices --simplify --fuse",
        "--lower-to-host",
        "--plan-memory --emit-bytecode",
    ]
    assert opt.main(f"p.mlir {' '.join(passes[:stages])} -o staged".split()) == 0
    assert run("staged ordered.npz -o out.npz") == 0
    check_results()


def test_results_are_printed_or_written_one_to_a_file(capfd):
    assert run("p.mlir x.npy 2 0") == 0
    assert capfd.readouterr().out.startswith(f"result 0: float32[2, 3] on cpu\n{X * 2}\nresult 1: ")
    assert run("p.mlir x.npy 2 1 -o a.npy -o b") == 0
    np.testing.assert_array_equal([np.load("a.npy"), np.load("b")], [X * 2, X * 2 - 1])


def test_weights_and_bfloat16(tmp_path, capfd):
    values = np.arange(100).astype(DType.bfloat16.numpy)
    builder = Builder()
    module = builder.finish(builder.input("x", (100,), "bfloat16") + builder.constant(values, name="w"))
    (tmp_path / "p.mlir").write_text(str(module))
    safetensors.numpy.save_file(dict(module.weights), "w.safetensors")
    for saved in (values, values.astype(np.float32)):
        np.save("x.npy", saved)
        assert run("p.mlir x.npy --weights w.safetensors -o out.npy") == 0
        np.testing.assert_array_equal(np.load("out.npy"), np.arange(100, dtype=np.float32) * 2, strict=True)
    assert run("p.mlir x.npy") == 1
    assert "'w', which is not among the weights" in capfd.readouterr().err
    np.save("x.npy", np.full(100, 0.1, np.float32))
    assert run("p.mlir x.npy --weights w.safetensors") == 1
    assert "float32 values that bfloat16 cannot hold" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("x.npy 2", "argument 'y' is missing: expected 3 inputs, got 2; the program takes (x, scale, y)"),
        ("x.npy 2 1 0", "expected 3 inputs, got 4"),
        ("z=1", "there is no argument 'z'"),
        ("named.npz y=1", "argument 'y' is given twice"),
        ("x=ordered.npz", "'ordered.npz' has no array 'x'"),
        (
            "wide.npy 2 1",
            "argument 'x': expected a tensor of float32 with shape (?, 3) on cpu, got a tensor of float64",
        ),
        ("1 2 1", "got the number 1"),
        ("x.npy x.npy 1", "argument 'scale': expected a Python scalar"),
        ("missing.npy", "cannot read 'missing.npy'"),
        ("p.mlir", "'p.mlir' is not a .npy or .npz file"),
        ("pickled.npy", "holds pickled objects"),
        ("pickled.npz", "holds pickled objects"),
        ("cut_x.npy", "is damaged"),
        ("cut_named.npz", "is damaged"),
        ("named.npz -o one.npy", "the program has 2 results"),
        ("named.npz -o a.npy -o a.npy", "the same file"),
        ("named.npz --device tpu", "unknown device 'tpu'"),
        ("named.npz --fast", "unrecognized arguments: --fast"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_inputs(capfd, inputs, message):
    assert run(f"p.mlir {inputs}") == 1
    out, err = capfd.readouterr()
    assert not out and err.startswith("devir: error: ") and message in err


def test_unknown_subcommand(capfd):
    assert cli.main(["walk"]) == 1
    assert "invalid choice: 'walk'" in capfd.readouterr().err
