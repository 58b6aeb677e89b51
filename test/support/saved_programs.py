"""What the tests of saving, serving and exporting share."""

import json
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np

import devir

HEADER = struct.Struct("<8sIQQ")
ROOT = Path(__file__).parent.parent.parent
SCORER = ROOT / "examples" / "c" / "scorer.mlir"
FEATURES = np.array([[1, 2, 3], [-1, 0, 0.5]], np.float32)
SCORES = np.tanh(FEATURES @ [[0.5, -1, 0.25, 0], [1, 0.5, -0.5, 2], [-0.25, 0, 1, -1]]) @ [
    [1, -1],
    [0.5, 2],
    [-2, 1],
    [0.25, 0.5],
]

TABLE = np.arange(160, dtype=np.float32).reshape(20, 8) / 16
IDS = np.array([3, 0, 19])


def lookup(table=TABLE):
    """It has a weight, a symbolic size, a scalar, an arena, a fault and two results."""
    b = devir.Builder()
    ids, scale = b.input("ids", ("n",), "int64"), b.scalar_input("scale")
    rows = b.constant(table, name="table").gather(ids) * scale
    return b.finish(rows, rows - rows.sum(0))


def check_lookup(program, ids=IDS, scale=2.0, table=TABLE):
    rows, centered = program(ids, scale)
    np.testing.assert_array_equal(rows, table[ids] * scale)
    np.testing.assert_array_equal(centered, rows - rows.sum(0))


def python(code, *arguments, timeout=300, **options):
    """What `code` prints in a new process, in which these helpers can be imported."""
    setup = f"import sys; sys.path.append({str(ROOT / 'test')!r})\n"
    command = [sys.executable, "-c", setup + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def rewrite(path, change=lambda manifest: None, version=None):
    """As another release might have written it."""
    whole = path.read_bytes()
    magic, stated, text_bytes, data_bytes = HEADER.unpack_from(whole)
    manifest = json.loads(whole[HEADER.size : HEADER.size + text_bytes])
    change(manifest)
    text = json.dumps(manifest).encode().ljust(text_bytes + 8192)
    body = (
        HEADER.pack(magic, version or stated, len(text), data_bytes)
        + text
        + whole[HEADER.size + text_bytes : -4]
    )
    path.write_bytes(body + struct.pack("<I", zlib.crc32(body)))
