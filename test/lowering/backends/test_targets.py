"""Building for a CPU level other than this machine's."""

import shutil
import subprocess

import numpy as np
import pytest

import devir
from devir.lowering.backends.cpu.target import TARGETS, host_target

HALVES = np.arange(2**16).astype(np.uint16).view(np.float16)
WEIGHT = np.linspace(-1, 1, 21 * 19, dtype=np.float32).reshape(21, 19)


def mixed():
    b = devir.Builder()
    half, single, x = (
        b.input("half", ("n",), "float16"),
        b.input("single", ("m",)),
        b.input("x", ("rows", 21)),
    )
    narrow = single.cast("float16"), single.cast("bfloat16").cast("float32")
    return b.finish(half.cast("float32"), *narrow, (x @ b.constant(WEIGHT)).tanh().softmax())


@pytest.mark.parametrize("name", TARGETS)
def test_a_level_runs_where_it_can_and_is_refused_elsewhere(name, tmp_path):
    target, host, path = TARGETS[name], host_target(), tmp_path / "mixed.devir"
    devir.compile(mixed(), target=name).save(path)
    if target.architecture != host.architecture or not set(target.features) <= set(host.features):
        with pytest.raises(devir.Error, match="this program's code"):
            devir.load(path)
        return
    with np.errstate(all="ignore"):
        exact = HALVES.astype(np.float32)
        ties = (exact[:-1] + exact[1:]) / 2
        ends = np.float32([65519.99, 65520, 1e30, 1e-30])
        singles = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), ends])
        rounded = singles.astype(np.float16)
    widened, halves, _, scores = devir.load(path)(HALVES, singles, WEIGHT.T)
    for got, expected in ((widened, exact), (halves, rounded)):
        np.testing.assert_array_equal(got, expected)
        assert (np.signbit(got) == np.signbit(expected)).all()
    powers = np.exp(np.tanh(WEIGHT.T @ WEIGHT))
    np.testing.assert_allclose(scores, powers / powers.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
@pytest.mark.parametrize("name", TARGETS)
def test_no_level_needs_a_compilers_support_library(name, tmp_path):
    code = devir.compile(mixed(), target=name)._executor.executable.code["cpu"]
    for image in (*code.kernels, code.pool):
        (tmp_path / "code.o").write_bytes(image)
        needed = subprocess.check_output(["nm", "--undefined-only", tmp_path / "code.o"], text=True)
        assert " __" not in needed


def test_an_unknown_level_is_refused_with_the_choices():
    with pytest.raises(devir.Error, match="unknown CPU target 'z80'; use one of x86-64-v4"):
        devir.compile(mixed(), target="z80")
