"""devir compile and devir bench, and the files that every command takes."""

import io
import json
import os
import select
import shutil

import numpy as np
import pytest
import torch

import devir
from devir import progress
from devir.cli import main
from devir.dialect.parse.reader import read_file

from support.saved_programs import FEATURES, SCORER, SCORES


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SCORER, "scorer.mlir")
    np.save("x.npy", FEATURES)


def test_text_and_bytecode_compile_to_a_file_that_runs(tmp_path):
    (tmp_path / "bytes.mlirbc").write_bytes(read_file(SCORER).bytecode())
    for source in ("scorer.mlir", "bytes.mlirbc"):
        assert main(["compile", source]) == 0
        os.rename(source.split(".")[0] + ".devir", "no suffix")
        assert main(["run", "no suffix", "x.npy", "-o", "y.npy"]) == 0
        np.testing.assert_allclose(np.load("y.npy"), SCORES, rtol=1e-5)


def test_an_exported_program_with_nested_inputs_and_results(tmp_path, capfd):
    class Model(torch.nn.Linear):
        def forward(self, pair, *, shift):
            return {"y": super().forward(pair[0] * pair[1]) + shift}

    model, x = Model(3, 3), torch.from_numpy(FEATURES)
    torch.export.save(torch.export.export(model, ((x, x + 1),), {"shift": x + 2}), "model.pt2")
    assert main(["compile", "model.pt2"]) == 0
    for source in ("model.pt2", "model.devir"):
        assert main(["run", source, "shift=x.npy", "x.npy", "x.npy", "-o", "y.npy"]) == 0
        torch.testing.assert_close(torch.from_numpy(np.load("y.npy")), model((x, x), shift=x)["y"])
    whole = (tmp_path / "model.pt2").read_bytes()
    for damaged in (whole[:500], whole.replace(model.bias.detach().numpy().tobytes(), bytes(12))):
        (tmp_path / "model.pt2").write_bytes(damaged)
        with pytest.raises(devir.Error, match="as an exported program"):
            devir.compile("model.pt2")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("inputs", [["x.npy"], ["--size", "5"], ["--size", "features=5"]])
def test_bench_counts_its_calls(inputs, capsys):
    assert (
        main(["bench", "scorer.mlir", *inputs, "--calls", "7", "--threads", "1", "--json", "--profile"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert (report["calls"], report["threads"], len(report["kernels"])) == (7, 1, 2)
    assert 0 < report["least"] <= report["median"] <= report["p90"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench scorer.mlir", "1 size that may vary; give inputs, or --size features=N"),
        ("bench scorer.mlir --size y=1", "there is no argument 'y'"),
        ("bench scorer.mlir --size big", "--size big is not valid"),
        ("bench scorer.mlir --seconds nan", "more than 0"),
        ("compile scorer.mlir -o scorer.mlir", "would replace its input"),
        ("compile scorer.mlir -o absent/out.devir", "cannot write 'absent/out.devir'"),
        ("compile scorer.mlir --target z80", "unknown CPU target"),
        ("compile scorer.mlir --gpu-target sm_10", "unknown GPU target"),
        ("compile absent.pt2", "No such file"),
        ("run absent.devir", "No such file"),
        ("run absent.devir --device cpu", "leave out --device"),
        ("export-c scorer.mlir --name a;b", "use a C identifier"),
        ("export-c scorer.mlir --device cuda:0", "uses cuda:0"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_progress_shows_on_a_terminal_only_and_is_erased(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    shown, pipe = b"", io.StringIO()
    with open(terminal, "w") as stream, open(screen, "rb", buffering=0) as reader:
        with progress.showing(stream):
            devir.compile(SCORER)
            while b"generating machine code" not in shown:
                assert select.select([reader], [], [], 60)[0]
                shown += reader.read(4096)
        while not shown.endswith(b"\r\x1b[K"):
            assert select.select([reader], [], [], 60)[0]
            shown += reader.read(4096)
    with progress.showing(pipe):
        devir.compile(SCORER)
    assert not pipe.getvalue()
