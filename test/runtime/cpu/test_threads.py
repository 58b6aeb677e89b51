import os

import pytest

import devir
from devir.runtime.cpu import threads


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ("0::/", {"cpu.max": "50000 100000"}, [1]),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, [4]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("4:cpuset:/", {"cpu.max": "50000 100000"}, []),
    ],
)
def test_cgroup_limits(tmp_path, membership, files, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(threads.cgroup_limits(tmp_path)) == limits


@pytest.mark.parametrize(("limits", "count"), [([], 6), ([8, 4], 4), ([8], 6)])
def test_the_default_is_the_tightest_limit(monkeypatch, limits, count):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)))
    monkeypatch.setattr(threads, "cgroup_limits", lambda: limits)
    assert threads.thread_count(None) == count


@pytest.mark.parametrize(("value", "count"), [("1", 1), (" 4,2", 4), ("64", 6), ("", 6), ("0", 6), ("x", 6)])
def test_the_default_respects_omp_num_threads(monkeypatch, value, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)))
    monkeypatch.setattr(threads, "cgroup_limits", list)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert (threads.thread_count(None), threads.thread_count(5)) == (count, 5)


@pytest.mark.parametrize("count", [0, -1, 1.0, "2", True, 10**6])
def test_bad_counts_are_refused(count):
    with pytest.raises(devir.Error, match="integer from 1 to"):
        threads.thread_count(count)
