"""The attribute in which a function keeps its `Forecast` until it is serialized."""

from __future__ import annotations

import json

from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import func, ir
from devir.runtime.plan.forecast import Forecast
from devir.runtime.saved.json_codec import Decoder, encode

_FORECAST = "devir.forecast"


def write_forecast(function: func.FuncOp, forecast: Forecast) -> None:
    function.attributes[_FORECAST] = ir.StringAttr.get(json.dumps(encode(forecast, bytes.hex)))


def read_forecast(function: func.FuncOp) -> Forecast | None:
    if (stated := function.attributes.get(_FORECAST)) is None:
        return None
    try:
        return Decoder(bytes.fromhex).decode(json.loads(stated.value), Forecast)
    except (AttributeError, TypeError, ValueError, RecursionError):
        message = f"{_FORECAST} is not as --place-layers wrote it; remove it"
        raise CompileError.at(function.location, message) from None
