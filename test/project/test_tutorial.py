"""The tutorial works when it is followed step by step, and shows what each step prints."""

import re
import shlex
import sys
from pathlib import Path

from devir import opt

PAGE = Path(__file__).parents[2] / "docs/guide/tutorial.md"


def test_the_tutorial(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names, shown = {}, 0
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE
    ):
        if language == "mlir":
            lines = (".*?".join(map(re.escape, line.strip().split("..."))) for line in block.splitlines())
            pattern = "\n *".join(line if line != ".*?" else "(?s:.*?)" for line in lines)
            assert re.search(pattern, printed := "".join(capfd.readouterr())), (
                f"{block}\nis not in\n{printed}"
            )
            shown += 1
        elif language == "sh":
            command, *arguments = shlex.split(block)
            assert (command, opt.main(arguments)) == ("devir-opt", 0)
        elif file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        else:
            exec(block, names)
    assert shown == 4
    del sys.modules["rsqrt"]
