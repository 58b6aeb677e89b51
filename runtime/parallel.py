"""Shares the work of loading a program between threads."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any


def map_in_threads(threads: int, function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """`concurrent.futures` would refuse work once the main thread has returned, as a server's may have."""
    pending = deque(enumerate(zip(*arguments, strict=True)))
    results: list[Any] = [None] * len(pending)
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                position, given = pending.popleft()
            except IndexError:
                return
            try:
                results[position] = function(*given)
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Thread(target=work) for _ in range(min(threads, len(pending)) - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results
