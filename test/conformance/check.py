"""Compiles the samples of one entry and compares them with eager PyTorch."""

import contextlib
import io
import traceback

from conformance.cases import cases_of
from conformance.outcomes import STATUSES, Outcome

import devir
from devir.dialect.diagnostics import CompileError

_BY_FLOAT64 = "pass", "float64"


def check(name, dtype, count, device):
    cases, available = cases_of(name, dtype, count)
    if not cases:
        return Outcome(name, dtype, "no samples", available=available)
    with devir.emulate_cuda() if device == "cuda" else contextlib.nullcontext():
        verdicts = _verdicts(cases, device)
    status, detail = min(verdicts, key=lambda verdict: STATUSES.index(verdict[0]))
    counts = len(cases), available, sum(verdict[0] == "pass" for verdict in verdicts)
    return Outcome(
        name, dtype, status, "" if status == "pass" else detail, *counts, verdicts.count(_BY_FLOAT64)
    )


def _verdicts(cases, device):
    """The samples share one program. If that fails, each gets its own."""

    def model(inputs):
        return [case.call(tensors) for case, tensors in zip(cases, inputs, strict=True)]

    inputs = [case.tensors() for case in cases]
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Export prints the graphs that it gives up on.
            program = devir.compile(model, (inputs,), device=None if device == "cpu" else device, threads=1)
        results = program(inputs)
    except Exception as error:
        if len(cases) > 1:
            apart = [verdict for case in cases for verdict in _verdicts([case], device)]
            if any(status != "pass" for status, _ in apart):
                return apart
        if _is_refusal(error):
            return [("refused", error.diagnostics[0].message.partition("\n")[0])]
        last = traceback.extract_tb(error.__traceback__)[-1]
        return [("crash", f"sample {cases[0].number}: {error!r} at {last.filename}:{last.lineno}")]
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
