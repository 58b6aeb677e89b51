"""Compiles the samples of one entry and compares them with eager PyTorch."""

import contextlib
import io
import traceback

from torch.export import Dim

import devir
from devir.dialect.diagnostics import CompileError

from conformance.cases import cases_of
from conformance.outcomes import STATUSES, Outcome

_BY_FLOAT64 = "pass", "float64"


def check(name, dtypes, count, device, dynamic=False):
    """An outcome for each dtype."""
    found = {dtype: cases_of(name, dtype, count) for dtype in dtypes}
    cases = [case for chosen, _ in found.values() for case in chosen]
    with devir.emulate_cuda() if device == "cuda" else contextlib.nullcontext():
        verdicts = iter(_verdicts(cases, device, dynamic) if cases else ())
    return [
        _outcome(name, dtype, [next(verdicts) for _ in chosen], available)
        for dtype, (chosen, available) in found.items()
    ]


def _outcome(name, dtype, verdicts, available):
    status, detail = min(verdicts, key=lambda verdict: STATUSES.index(verdict[0]), default=("no samples", ""))
    counts = len(verdicts), available, sum(verdict[0] == "pass" for verdict in verdicts)
    return Outcome(
        name, dtype, status, "" if status == "pass" else detail, *counts, verdicts.count(_BY_FLOAT64)
    )


def _verdicts(cases, device, dynamic):
    """The samples share one program. If that fails, each gets its own."""

    def model(inputs):
        return [case.call(tensors) for case, tensors in zip(cases, inputs, strict=True)]

    inputs = [case.tensors() for case in cases]
    shapes = [[[Dim.AUTO] * x.dim() for x in tensors] for tensors in inputs]
    options = {
        "device": None if device == "cpu" else device,
        "dynamic_shapes": (shapes,) if dynamic and any(inputs) else None,
    }
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Export prints the graphs that it gives up on.
            program = devir.compile(model, (inputs,), threads=1, **options)
        results = program(inputs)
    except Exception as error:
        if len(cases) > 1:
            apart = [verdict for case in cases for verdict in _verdicts([case], device, dynamic)]
            if any(status != "pass" for status, _ in apart):
                return apart
        if _is_refusal(error):
            return [("refused", error.diagnostics[0].message.partition("\n")[0])] * len(cases)
        last = traceback.extract_tb(error.__traceback__)[-1]
        return [("crash", f"sample {cases[0].number}: {error!r} at {last.filename}:{last.lineno}")] * len(
            cases
        )
    return [_compared(case, result) for case, result in zip(cases, results, strict=True)]


def _is_refusal(error):
    """It has a source line, and is not the dialect's complaint about what a rule built."""
    return isinstance(error, CompileError) and all(
        each.position and "'devir." not in each.message and "bug in devir" not in each.message
        for each in error.diagnostics
    )


def _compared(case, results):
    try:
        return _BY_FLOAT64 if case.compare(results) else ("pass", "")
    except AssertionError as error:
        return "wrong", f"sample {case.number}: {' '.join(str(error).split())}"
