"""Adds findings to a report, each at the user's line and each line once."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable, Sequence
from typing import IO

from devir.frontend.check import stack
from devir.frontend.check.report import ERROR, NOT_IMITATED, Finding, Report
from devir.frontend.check.stack import Line

Explanation = tuple[str, Sequence[str]]  # a message and its notes


class Log:
    def __init__(self, spool: IO[bytes]) -> None:
        self.report = Report()
        self._spool = spool  # Forked processes, such as a DataLoader's workers, append their errors to it.
        self._process = os.getpid()

    def add(self, kind: str, explain: Callable[[], Explanation], size: int = 0) -> Finding | None:
        """Counts an event on the running line. Only its first is explained."""
        frame, inner = stack.users_frame(), stack.calling_frame()
        if stack.is_silenced(frame) or stack.is_silenced(inner):
            return None
        line = Line.of(frame)
        if (finding := self.report.findings.get((kind, *line))) is None:
            text, notes = explain()
            if inner is not frame:
                notes = [f"the call is made by {inner.f_code.co_qualname}, at {Line.of(inner)}", *notes]
            finding = self.report.findings.setdefault((kind, *line), Finding(kind, *line, text, tuple(notes)))
            if kind == ERROR and os.getpid() != self._process:
                os.write(self._spool.fileno(), pickle.dumps(finding))
        finding.count += 1
        finding.bytes += size
        return finding

    def error(self, text: str, *notes: str) -> None:
        self.add(ERROR, lambda: (text, notes))

    def not_imitated(self, text: str) -> None:
        self.add(NOT_IMITATED, lambda: (f"not imitated: {text}", ()))

    def collect_from_forks(self) -> bool:
        """Adds the errors of forked processes to the report, and says whether there are any."""
        file = self._spool.fileno()
        size = os.fstat(file).st_size
        spooled = io.BytesIO(os.pread(file, size, 0))
        while spooled.tell() < size:
            finding = pickle.load(spooled)
            finding.count = 1
            self.report.findings.setdefault((finding.kind, finding.file, finding.line), finding)
        return size > 0
