import html.parser
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import devir
from devir.cli import main
from devir.dialect.builders.builder import ModuleBuilder
from devir.dialect.diagnostics import Position, make_location
from devir.dialect.types import TensorType
from devir.runtime.device import CPU
from devir.runtime.dtypes import DType
from devir.runtime.report.activity import Event
from devir.runtime.report.outline import Fold, outline

MIXED = """
!host = tensor<?x8xf32, #devir.device<"cpu">>
!gpu = tensor<?x8xf32, #devir.device<"cuda:0">>
func.func @main(%x: !host {devir.sizes = ["n", "8"]}) -> !host
    attributes {devir.symbols = {n = {max = 100, example = 5}}} {
  %0 = "devir.abs"(%x) : (!host) -> !host loc("first"("model.py":3:1))
  %1 = "devir.neg"(%0) : (!host) -> !gpu loc("second.inner"("model.py":7:2))
  %2 = "devir.mul"(%1, %1) : (!gpu, !gpu) -> !gpu loc("second.inner"("model.py":8:2))
  %3 = "devir.copy"(%2) : (!gpu) -> !host loc("model.py":9:1)
  return %3 : !host
}
"""
HOSTILE = "</script><img src=x onerror=alert(1)>\"'&amp;$title<!--\x1b[2J\u202e\n"


@pytest.fixture(scope="module")
def program():
    return devir.compile(MIXED)


@pytest.fixture(scope="module")
def hostile():
    builder = ModuleBuilder()
    x = builder.argument(HOSTILE, TensorType((4,), DType.float32, CPU))
    with builder.module.editing():
        builder.location = make_location(Position(HOSTILE, 1), f"{HOSTILE}.{HOSTILE}")
    with builder.on("cuda:0"):
        y = -x
    return devir.compile(builder.returning([y.to("cpu")]))


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_each_copy_has_its_size_line_and_reason(program):
    report = program.explain()
    assert [(copy.origin, copy.device, copy.nbytes, copy.source, copy.reason) for copy in report.copies] == [
        (
            *("cpu", "cuda:0", 160, "model.py:7:2"),
            "neg in second.inner runs on cuda:0 and needs the result of abs in first, which is on cpu",
        ),
        ("cuda:0", "cpu", 160, "model.py:9:1", "result 0 is returned on cpu"),
    ]
    assert {name: (each.ops, each.kernels) for name, each in report.devices.items()} == {
        "cpu": (1, 1),
        "cuda:0": (2, 1),
    }
    assert report.devices["cuda:0"].in_use == (0, 160, 320, 160)
    assert "n = 5" in str(report) and "at model.py:7:2 (second.inner)" in str(report)


def test_it_agrees_with_a_run_and_says_when_gpus_are_emulated(program):
    with devir.emulate_cuda():
        report, profile = program.explain(), program.profile(np.ones((5, 8), "float32"))
    assert {name: each.peak_bytes for name, each in report.devices.items()} == profile.peak_bytes
    assert [copy.nbytes for copy in report.copies] == [copy.nbytes for copy in profile.transfers]
    assert "are emulated" in str(report) and "are emulated" in report._repr_html_()
    assert "emulated" not in str(program.explain())


def test_a_saved_program_is_explained_without_mlir_or_gpus(program, tmp_path):
    program.save(tmp_path / "mixed.devir")
    code = (
        "import sys, devir.cli; status = devir.cli.main(['explain', 'mixed.devir', '--html', 'page.html']);"
        "assert not {'torch_mlir', 'torch', 'cupy'} & set(sys.modules); sys.exit(status)"
    )
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert shown == f"{program.explain()}\n"
    assert "model.py:7:2" in Page((tmp_path / "page.html").read_text()).text
    moved = devir.load(tmp_path / "mixed.devir", {"cuda:0": "cuda:3"}).explain()
    assert moved.copies[0].device == "cuda:3" and "cuda:0 is now cuda:3" in moved.copies[0].reason


def test_the_command_takes_ir_and_spares_its_input(program, tmp_path, capsys):
    source = tmp_path / "mixed.mlir"
    source.write_text(MIXED)
    assert main(["explain", str(source)]) == 0
    assert capsys.readouterr().out == f"{program.explain()}\n"
    assert main(["explain", str(source), "--html", str(source)]) == 1
    assert "would replace its input" in capsys.readouterr().err and source.read_text() == MIXED


def test_a_program_with_nothing_to_do():
    report = devir.compile("func.func @main(%x: f64) -> f64 { return %x : f64 }").explain()
    assert "0 ops in 0 kernels, 0 copies" in str(report) and "Nothing is copied" in report._repr_html_()


def test_names_stay_text(hostile, tmp_path):
    report = hostile.explain()
    report.save_html(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert [tag for tag, _ in page.tags if tag in ("script", "img")] == ["script", "script"]
    assert not any({"src", "href", "onerror"} & set(attributes) for _, attributes in page.tags)
    assert "<img src=x onerror=alert(1)>" in page.text
    assert all(line.isprintable() for line in str(report).split("\n"))
    frames = Page(2 * hostile._repr_html_()).tags
    assert [tag for tag, _ in frames] == ["iframe", "iframe"]
    assert frames[0][1]["srcdoc"] == (tmp_path / "page.html").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_the_graph(hostile, tmp_path):
    hostile.explain().save_html(tmp_path / "page.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'user'}"]
    drawn = subprocess.check_output([*command, (tmp_path / "page.html").as_uri()], text=True, timeout=120)
    tags = Page(drawn).tags
    rows = [match[1] for _, each in tags if (match := re.match(r"row (\w+)", each.get("class", "")))]
    assert rows == ["argument", "copy", "kernel", "copy", "result"]
    assert sum(each.get("class") == "crossing" for _, each in tags) == 2
    assert "img" not in dict(tags)


@pytest.mark.parametrize(
    "path_of", [lambda n: "", lambda n: f"{n}", lambda n: f"layers.{n // 50}.part{n % 50 // 5}", "a.".__mul__]
)
def test_a_large_program_starts_as_one_screen(path_of):
    events = [Event("kernel", "cpu", "k", path_of(number), ops=("add",)) for number in range(2000)]
    root = outline(events)
    rows = [root]
    for row in rows:
        rows += row.children if isinstance(row, Fold) and row.is_open else []
    assert root.events() == events and 2 < len(rows) <= 33


def test_a_trace_has_every_kernel_and_copy_in_order(program, tmp_path):
    with devir.emulate_cuda():
        profile = program.profile(np.ones((3, 8), "float32"))
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    spans = sorted((each for each in events if each["ph"] == "X"), key=lambda each: each["ts"])
    assert [(each["cat"], names[each["pid"]], each["args"].get("bytes")) for each in spans] == [
        ("kernel", "cpu", None),
        ("copy", "cuda:0 (emulated)", 96),
        ("kernel", "cuda:0 (emulated)", None),
        ("copy", "cpu", 96),
    ]
