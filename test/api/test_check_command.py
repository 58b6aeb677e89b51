"""`devir check`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from devir.cli import main

BUGGY = "import torch\nprint('hello')\nx = torch.ones(2).cuda() + torch.ones(2)\nx.sum().item()\n"
THREADED = """\
import threading, time, torch
def work():
    time.sleep(0.1)
    torch.ones(1).cuda().numpy()
threading.Thread(target=work).start()
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(source, *options, arguments=()):
        (tmp_path / "train.py").write_text(source)
        return main(["check", *options, "train.py", *arguments]), *capfd.readouterr()

    return run


def test_errors_fail_and_warnings_do_not(check):
    status, out, err = check(BUGGY)
    assert (status, out) == (1, "hello\n")
    assert err.startswith("train.py:3: error: Tensor.add mixes") and "train.py:4: warning:" in err
    status, _, err = check(BUGGY.replace("ones(2)\n", "ones(2)  # devir: ignore\n"))
    assert status == 0 and err.endswith("0 errors, 1 warning\n")


def test_the_script_runs_as_under_python(check, tmp_path):
    (tmp_path / "beside_train.py").write_text("")
    source = "import sys, torch, beside_train\nprint(__name__, sys.argv[1:], torch.cuda.device_count())"
    status, out, _ = check(source, "--count", "3", arguments=["--json", "-m", "x"])
    assert (status, out) == (0, "__main__ ['--json', '-m', 'x'] 3\n")
    assert "train.py:4: error:" in check(THREADED)[2]


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("raise SystemExit(3)", 3, "0 errors"),
        ("raise SystemExit('no data')", 1, "no data"),
        (BUGGY + "raise SystemExit(0)", 1, "1 error"),
        (BUGGY + "1 / 0", 1, "ZeroDivisionError: division by zero\ntrain.py:3: error"),
        ("def", 1, "SyntaxError"),
    ],
)
def test_a_script_that_ends_early(check, source, status, message):
    found, _, err = check(source)
    assert found == status and message in err and "runpy" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "there is no file 'missing.py'"),
        (["-m", "missing"], "No module named missing"),
        (["--count", "0", __file__], "must be an integer from 1"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["check", *arguments]) == 1
    assert message in capsys.readouterr().err


TEE = "class Tee:\n    write, flush = sys.stdout.write, sys.stdout.flush\nsys.stdout = Tee()"


@pytest.mark.parametrize(
    "change", ["sys.stdout.close()", "sys.stdout = None", TEE, "sys.stdout = open('log', 'w')"]
)
def test_a_script_may_close_or_replace_its_output(change, tmp_path):
    (tmp_path / "train.py").write_text(f"import sys\n{change}\n")
    main = "import sys, devir.cli; sys.exit(devir.cli.main())"
    command = [sys.executable, "-c", main, "check", "--json", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["errors"], done.stderr) == (0, [], "")


def test_pytest_with_json_and_without_mlir(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys, pytest, torch\n"
        "@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')\n"
        "def test_it():\n"
        "    assert 'torch_mlir' not in sys.modules\n"
        "    torch.ones(1, device='cuda').numpy()\n"
    )
    main = "import sys, devir.cli; sys.exit(devir.cli.main())"
    command = [sys.executable, "-c", main, "check", "--json", "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], report["warnings"]) == (1, 0, []) and "1 passed" in done.stderr
    assert [(error["file"], error["line"]) for error in report["errors"]] == [
        (str(tmp_path / "test_it.py"), 5)
    ]


def test_the_docs_show_real_output(monkeypatch, capsys):
    monkeypatch.chdir(Path(__file__).parents[2])
    pages = "".join(Path(page).read_text("utf-8") for page in ("README.md", "docs/guide/check.md"))
    shown = re.findall(r"^\$ devir (check .*)\n((?:.*\n)*?)```", pages, re.MULTILINE)
    assert shown
    for command, output in shown:
        main(command.split())
        assert capsys.readouterr().err == output
