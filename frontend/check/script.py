"""Runs a script or a module under a check, as `python` would run it."""

from __future__ import annotations

import os
import runpy
import sys
import threading
import traceback
from collections.abc import Sequence
from unittest import mock

from devir.frontend.check import stack
from devir.frontend.check.report import Report
from devir.frontend.check.session import checking


@stack.boundary
def check_script(target: str, arguments: Sequence[str], is_module: bool, count: int) -> tuple[Report, int]:
    """The report, and the status with which Python would have exited."""
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    earlier = set(threading.enumerate())
    with (
        mock.patch.object(sys, "argv", [target, *arguments]),
        mock.patch.object(sys, "path", [folder, *sys.path[1:]]),
        checking(count) as report,
    ):
        try:
            if is_module:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(target), run_name="__main__")
            status = 0
        except SystemExit as stop:
            status = _status_of(stop)
        except (Exception, KeyboardInterrupt) as error:
            _print_traceback(error)
            status = 130 if isinstance(error, KeyboardInterrupt) else 1
        _join_threads(earlier)
    return report, status


def _status_of(stop: SystemExit) -> int:
    if isinstance(stop.code, int | None):
        return stop.code or 0
    print(stop.code, file=sys.stderr)
    return 1


def _print_traceback(error: BaseException) -> None:
    """As Python does, but without the frames of the check."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame
        for frame in summary.stack
        if stack.owner_of(frame.filename) is not stack.Owner.CHECKER and "runpy" not in frame.filename
    ]
    print("".join(summary.format()), end="", file=sys.stderr)


def _join_threads(earlier: set[threading.Thread]) -> None:
    """Python waits for the script's threads. Those of an executor are told to end only as it exits."""
    for thread in set(threading.enumerate()) - earlier:
        module = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        if not thread.daemon and not module.startswith("concurrent.futures"):
            thread.join()
