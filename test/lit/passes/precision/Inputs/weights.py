"""Writes the weights of this folder's tests to the path that it is given."""

import sys

import numpy as np
import safetensors.numpy

codes = (np.arange(64 * 8).reshape(64, 8) % 13).astype(np.int8)
safetensors.numpy.save_file({"codes": codes, "w": codes.astype(np.float32)}, sys.argv[1])
