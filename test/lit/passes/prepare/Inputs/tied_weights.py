"""Writes the weights of share_packed_weights.mlir to the path that it is given."""

import sys

import numpy as np
import safetensors.numpy

table = np.arange(20 * 6, dtype=np.float32).reshape(20, 6)
safetensors.numpy.save_file({"table": table, "other": table + 1}, sys.argv[1])
