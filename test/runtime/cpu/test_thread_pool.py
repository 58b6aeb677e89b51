import gc
import os
import time

import numpy as np

import devir

from support.saved_programs import FEATURES, SCORER, SCORES


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def test_programs_share_a_pool_which_ends_with_the_last(tmp_path):
    devir.compile(SCORER).save(tmp_path / "scorer.devir")
    before = thread_ids()
    programs = [devir.load(tmp_path / "scorer.devir", threads=13) for _ in range(2)]
    for position in range(2):
        programs[position](FEATURES)
    # The threads that checked the file have been joined, but may still be listed.
    deadline = time.monotonic() + 10
    while len(workers := thread_ids() - before) > 12 and time.monotonic() < deadline:
        os.sched_yield()
    assert len(workers) == 12
    del programs[0]
    gc.collect()
    assert workers <= thread_ids()
    np.testing.assert_allclose(programs.pop()(FEATURES), SCORES, rtol=1e-5)
    gc.collect()
    while workers & thread_ids() and any(map(is_exiting, workers)):
        os.sched_yield()
    assert not workers & thread_ids()


def is_exiting(thread):
    """A joined thread may be listed for a moment longer."""
    try:
        with open(f"/proc/self/task/{thread}/stat") as stat:
            return bool(int(stat.read().rpartition(")")[2].split()[6]) & 4)  # PF_EXITING
    except OSError:
        return False
