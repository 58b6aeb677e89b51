"""What lit cannot say easily of devir-opt: files, pipes, weights and scale."""

import cProfile
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from devir import Builder, compile, to_ir
from devir.files.weights import read_weights
from devir.opt import main
from devir.runtime.dtypes import DType

TOOL = Path(sys.executable).parent / "devir-opt"


def chain(tmp_path, length):
    lines = [f'%v{n + 1} = "devir.mul_tensor"(%v{n}, %s) : (!t, f64) -> !t' for n in range(length)]
    head = '!t = tensor<4xf32, #devir.device<"cuda">>\nfunc.func @main(%v0: !t, %s: f64) -> !t {'
    path = tmp_path / "chain.mlir"
    path.write_text("\n".join([head, *lines, f"return %v{length} : !t }}"]))
    return str(path)


def test_output_is_replaced_only_on_success(tmp_path):
    output, link, bad = tmp_path / "out.mlir", tmp_path / "link", tmp_path / "bad.mlir"
    output.write_text("old")
    output.chmod(0o640)
    link.symlink_to(output)
    bad.write_text("?")
    assert main([str(bad), "-o", str(link)]) == 1
    assert output.read_text() == "old"
    assert main([chain(tmp_path, 1), "-o", str(link)]) == 0
    assert "@main" in output.read_text()
    assert link.is_symlink() and output.stat().st_mode & 0o777 == 0o640
    assert len(os.listdir(tmp_path)) == 4


def test_a_failed_write_leaves_the_old_file(tmp_path):
    output = tmp_path / "out.mlir"
    output.write_text("old")
    command = ["sh", "-c", 'ulimit -f 1; exec "$@"', "sh", TOOL, chain(tmp_path, 100), "-o", output]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (
        1,
        f"devir-opt: error: cannot write '{output}': File too large\n",
    )
    assert output.read_text() == "old"
    assert len(os.listdir(tmp_path)) == 2


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    readable, writable = os.pipe()
    os.close(readable)
    finished = subprocess.run([TOOL, chain(tmp_path, 1)], stdout=writable, stderr=subprocess.PIPE)
    os.close(writable)
    assert (finished.returncode, finished.stderr) == (141, b"")


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_weights_in_and_out(tmp_path, capfd, dtype):
    data = (np.arange(80) % 3).astype(dtype.numpy).reshape(8, 10)
    builder = Builder()
    module = builder.finish(builder.constant(data, name="a"), builder.constant(data, name="b"))
    (tmp_path / "in.mlir").write_text(str(module))
    safetensors.numpy.save_file(dict(module.weights), tmp_path / "in.safetensors")
    weights = [f"--weights={tmp_path}/in.safetensors", f"--output-weights={tmp_path}/out.safetensors"]
    assert main([f"{tmp_path}/in.mlir", "--dedup-constants", *weights]) == 0
    assert capfd.readouterr().out.count("devir.weight") == 1
    ((name, written),) = safetensors.numpy.load_file(tmp_path / "out.safetensors").items()
    assert (name, written.dtype, written.shape, written.tobytes()) == (
        "a",
        data.dtype,
        data.shape,
        data.tobytes(),
    )


def test_an_exported_program_becomes_ir_and_weights_that_compile(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    model, x = torch.nn.Linear(16, 8), torch.ones(2, 16)
    torch.export.save(torch.export.export(model, (x,)), "m.pt2")
    assert main(["m.pt2", "--verify-roundtrip", "--canonicalize", "-o", "m.mlir", "--output-weights=w"]) == 0
    module = to_ir("m.mlir")
    module.weights = read_weights("w")
    program = compile(module)
    np.testing.assert_allclose(program(x.numpy()), model(x).detach(), atol=1e-6)
    program.save("m.devir")
    assert main(["m.pt2", "--weights=w"]) == main(["m.devir"]) == main(["m.pt2", "-o", "./m.pt2"]) == 1
    assert re.search(
        r"(?s)already has its weights.*holds no IR.*would replace the model", capfd.readouterr().err
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dedup-constant", "unknown option or pass '--dedup-constant'; did you mean '--dedup-constants'?"),
        ("--dedup-constants=fast", "pass 'dedup-constants' has no option 'fast'; it takes none"),
        ("--resolve-default-device=ordinal=one", "must be an integer, not 'one'"),
        ("--resolve-default-device=ordinal=128", "from 0 to 127"),
        ("--verify-devices=placed=maybe", "must be true or false"),
        ("--canonicalize=fast=1", "cannot add pass 'canonicalize'"),
        ("--pass-pipeline=builtin.module(nothing)", "there is no pass 'nothing'"),
        ("--pass-pipeline=builtin.module(cse", "missing ')'"),
        ("--pass-pipeline=builtin.module(cse})", "unbalanced '}'"),
        ("--pass-pipeline=cse;cse", "cannot read 'cse;cse' in the pass pipeline"),
        ("--pass-pipeline=gpu.module(dedup-constants)", "cannot be nested under 'gpu.module'"),
        ("--pass-pipeline=" + "any(" * 99 + ")" * 99, "nests more than 16 deep"),
        ("--verify-each=perhaps", "invalid boolean value"),
        ("-o", "option '-o' needs a value"),
        ("-o no/folder/out.mlir", "cannot write 'no/folder/out.mlir': No such file"),
        ("another.mlir", "unrecognized arguments: another.mlir"),
        ("--weights missing", "cannot read 'missing': No such file"),
        ("--weights chain.mlir", "'chain.mlir' is not a whole safetensors file"),
        ("--weights wide.safetensors", "weight 'w' in 'wide.safetensors' has dtype U32"),
        ("--split-input-file --output-weights w", "leave out --split-input-file"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_command_lines(tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    safetensors.numpy.save_file({"w": np.zeros(1, np.uint32)}, "wide.safetensors")
    assert main([chain(tmp_path, 1), *arguments.split()]) == 1
    out, err = capfd.readouterr()
    assert not out and "devir-opt: error: " in err and message in err


def test_work_grows_linearly_with_a_chain(tmp_path):
    def calls(length):
        arguments = [chain(tmp_path, length), "--replace-mul-tensor-with-mul-and-full", "--dedup-constants"]
        profile = cProfile.Profile()
        assert profile.runcall(main, [*arguments, "-o", str(tmp_path / "out.mlir")]) == 0
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(4000) < 4.1 * calls(1000)
