"""A process that runs functions on request, and is suspended in between so that its threads cannot spin."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from harness import ROOT

TIMEOUT_SECONDS = 900


class Failure(Exception):
    """An engine could not do what was asked. The message is short enough for a report."""


def environment(**variables: object) -> dict[str, str]:
    # Settings that hold a BLAS to an older CPU would handicap whoever uses it.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    path = os.pathsep.join(filter(None, [str(ROOT / "benchmarks"), kept.get("PYTHONPATH")]))
    return kept | {"PYTHONPATH": path} | {name: str(value) for name, value in variables.items()}


class Worker:
    """Starts with the first request, and again with the one after a crash."""

    def __init__(self, log: Path, variables: Mapping[str, object]) -> None:
        self.log, self._variables = log, variables
        self.process: subprocess.Popen[bytes] | None = None

    def ask(self, function: Callable[..., Any], *arguments: Any, alone: bool = False) -> Any:
        """`alone` leaves the worker's children suspended, such as a pool of compilers that is starting."""
        if self.process is None:
            self._start()
        if alone:
            self.process.send_signal(signal.SIGCONT)
        else:
            self._signal(signal.SIGCONT)
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(TIMEOUT_SECONDS):
                self.close()
                raise Failure(f"no answer in {TIMEOUT_SECONDS} s")
            succeeded, answer = self._pipe.recv()
        except (EOFError, OSError):
            raise Failure(f"its process ended with status {self.close()}") from None
        self._signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if not succeeded:
            raise Failure(answer)
        return answer

    def close(self) -> int | None:
        if self.process is None:
            return None
        self._signal(signal.SIGKILL)
        process, self.process = self.process, None
        return process.wait()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with theirs, self.log.open("a") as log:
            # Its own group takes in the compilers that it starts, and is hung up on if this process dies.
            self.process = subprocess.Popen(
                [sys.executable, "-m", "harness.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(**self._variables),
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def _serve(pipe: Connection) -> None:
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((True, function(*arguments)))
            except Exception as error:
                traceback.print_exc()
                pipe.send((False, f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
