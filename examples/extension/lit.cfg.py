"""Lets `lit examples/extension` run the RUN lines here, with the tools of the Python that runs lit."""

import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
config.name = "bias-silu"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(Path.cwd() / "build" / "lit-extension")
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), config.environment["PATH"]])
config.substitutions.append((r"\bFileCheck\b", "filecheck"))
