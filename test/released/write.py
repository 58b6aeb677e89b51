"""Writes the files of the current format version. Once a version is released, its files must never change.

Run it from the folder `test`: python -m released.write
"""

import pickle
import struct
import sys
import types
from pathlib import Path

import numpy as np

import devir

HERE = Path(__file__).parent

# Under a bare file name, so that no location names this machine's folders.
sources = sys.modules["released.sources"] = types.ModuleType("released.sources")
exec(compile((HERE / "sources.py").read_text(), "sources.py", "exec"), vars(sources))

with devir.emulate_cuda(count=2):
    programs = {name: make() for name, make in sources.PROGRAMS.items()}
    pickled = pickle.dumps((programs["scalars"], devir.tensor(np.arange(6).reshape(2, 3))))
    (version,) = struct.unpack_from("<I", pickled, pickled.index(b"\x89DEVIR\r\n") + 8)
    folder = HERE / f"version-{version}"
    folder.mkdir(exist_ok=True)
    for name, program in programs.items():
        program.save(folder / f"{name}.devir")
(folder / "program-and-tensor.pickle").write_bytes(pickled)
module = sources.tally_module()
(folder / "tally.mlir").write_text(module.text(locations=True))
(folder / "tally.mlirbc").write_bytes(module.bytecode())
