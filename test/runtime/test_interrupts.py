import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from devir.runtime import interrupts


@pytest.fixture(autouse=True)
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def steps_taken(*steps):
    taken = 0
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        for step in steps:
            step()
            taken += 1
    interrupts.poll()  # The flag does not outlive the block.
    return taken


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_waits_for_a_poll_or_for_a_second_one():
    assert steps_taken(interrupts.poll, ctrl_c, int, interrupts.poll, int) == 3
    assert steps_taken(ctrl_c, int, ctrl_c, int) == 2


def test_ctrl_c_ends_the_block_even_if_it_was_caught():
    def swallow():
        with contextlib.suppress(KeyboardInterrupt):
            interrupts.poll()

    assert steps_taken(ctrl_c, swallow) == 2


def test_other_threads_go_on():
    with ThreadPoolExecutor(1) as pool:
        assert steps_taken(ctrl_c, lambda: pool.submit(interrupts.poll).result()) == 2
