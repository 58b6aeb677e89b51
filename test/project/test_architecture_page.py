"""The IR on the architecture page is what the passes print."""

import re
from pathlib import Path

from devir.opt import main

PAGE = Path(__file__).parents[2] / "docs/internals/architecture.md"


def test_each_excerpt_is_in_its_passs_output(tmp_path, capsys):
    source, *excerpts = re.findall(r"^```mlir\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    (tmp_path / "page.mlir").write_text(source)
    assert main([str(tmp_path / "page.mlir"), "--lower", "--mlir-print-ir-after-all"]) == 0
    printed = capsys.readouterr().err
    for alias, meaning in re.findall(r"^(!\w+) = (.*)", source, re.MULTILINE):
        printed = printed.replace(meaning, alias)
    dumps = dict(re.findall(r"IR Dump After \w+ \(([\w-]+)\)(.*?)(?=// -----//|\Z)", printed, re.DOTALL))
    assert len(excerpts) >= 5
    for excerpt in excerpts:
        heading, *lines = excerpt.splitlines()
        rest = iter(line.strip() for line in dumps[heading.removeprefix("// after --")].splitlines())
        for line in lines:
            pattern = ".*".join(map(re.escape, line.strip().split("...")))
            assert any(re.fullmatch(pattern, each) for each in rest), f"{heading}: {line}"
