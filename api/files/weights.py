"""Reads and writes weights as safetensors."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from devir.console import writing
from devir.dialect.constants import Data, Weights
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError

_DTYPES = {
    "BOOL": DType.bool,
    "U8": DType.uint8,
    "I8": DType.int8,
    "I16": DType.int16,
    "I32": DType.int32,
    "I64": DType.int64,
    "F16": DType.float16,
    "BF16": DType.bfloat16,
    "F32": DType.float32,
    "F64": DType.float64,
}


def read_weights(path: str) -> Weights:
    try:
        with open(path, "rb") as file:
            entries = safetensors.deserialize(file.read())
    except OSError as error:
        raise ArgumentError(f"cannot read '{path}': {error.strerror}") from None
    except safetensors.SafetensorError as error:
        raise ArgumentError(f"'{path}' is not a whole safetensors file: {error}") from None
    named = {}
    for name, entry in entries:
        if entry["dtype"] not in _DTYPES:
            raise ArgumentError(
                f"weight '{name}' in '{path}' has dtype {entry['dtype']}; use one of {', '.join(_DTYPES)}"
            )
        named[name] = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]].numpy).reshape(entry["shape"])
    return Weights(named)


def write_weights(path: str, weights: Mapping[str, Data]) -> None:
    with writing(path) as file:
        file.write(
            safetensors.numpy.save({name: np.asarray(data, order="C") for name, data in weights.items()})
        )
