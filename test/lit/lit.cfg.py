"""Runs each .mlir file here through its RUN lines, with the tools of the Python that runs lit."""

import os
import shlex
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
here = Path(__file__).parent
tools = Path(sys.executable).parent

config.name = "devir"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = str(here)
config.test_exec_root = str(here.parent.parent / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([str(tools), config.environment["PATH"]])
config.environment["DEVIR_CACHE_DIR"] = str(here.parent.parent / "build" / "cache")
config.substitutions += [
    # The printed IR must read back, through bytecode too, as the same IR.
    ("%roundtrip", "devir-opt %s --emit-bytecode | devir-opt --mlir-print-op-generic | devir-opt"),
    (r"\bFileCheck\b", "filecheck"),
    ("%python", shlex.quote(sys.executable)),
]
