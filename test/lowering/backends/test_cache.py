"""The cache of compiled kernels."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import devir
from devir.lowering.codegen import cache, llvm_ir

from support.saved_programs import SCORER, check_lookup, lookup, python


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVIR_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DEVIR_CACHE_SIZE", raising=False)
    return tmp_path / "kernels"


def never():
    raise AssertionError("it was built again")


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_kernels_are_found_whatever_their_lines_and_weights(folder, monkeypatch, device):
    text = SCORER.read_text()
    first = devir.compile(text, device=device)
    monkeypatch.setattr(llvm_ir, "translate", lambda *_: never())
    second = devir.compile("\n\n" + text.replace("0.25", "0.75"), device=device)
    assert second._executor.executable.code == first._executor.executable.code
    with pytest.raises(AssertionError, match="built again"):
        devir.compile(text.replace("tanh", "exp"), device=device)


def test_another_compiler_does_not_find_an_entry(folder, monkeypatch):
    cache.cached(lambda: b"old", "key")
    monkeypatch.setattr("devir.runtime.cache._compiler_digest", lambda: b"next release")
    assert cache.cached(lambda: b"new", "key") == b"new"


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_damaged_entry_is_mended(folder, damage):
    cache.cached(lambda: b"code", "key")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached(lambda: b"code", "key") == cache.cached(never, "key") == b"code"


def test_the_entries_used_longest_ago_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("DEVIR_CACHE_SIZE", "2.5KB")
    for key in "ab":
        cache.cached(lambda: bytes(1000), key)
    (folder / "notes").write_bytes(bytes(5000))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    cache.cached(never, "a")
    cache.cached(lambda: bytes(1000), "c")
    assert len(list(folder.iterdir())) == 3 and (folder / "notes").exists()
    assert cache.cached(never, "a") == cache.cached(never, "c") != cache.cached(lambda: b"gone", "b")


def test_a_folder_that_cannot_be_written_only_turns_it_off(folder):
    folder.write_text("a file, since permissions do not stop root")
    check_lookup(devir.compile(lookup()))


def test_a_size_of_zero_turns_it_off_and_a_bad_one_is_refused(folder, monkeypatch):
    monkeypatch.setenv("DEVIR_CACHE_SIZE", "0")
    assert cache.cached(lambda: b"code", "key") == b"code" and not folder.exists()
    monkeypatch.setenv("DEVIR_CACHE_SIZE", "large")
    with pytest.raises(devir.Error, match="DEVIR_CACHE_SIZE: 'large'"):
        cache.cached(never, "key")


def test_processes_that_write_and_trim_at_once_read_only_whole_entries(folder, monkeypatch):
    monkeypatch.setenv("DEVIR_CACHE_SIZE", "300KB")
    code = """
from devir.lowering.codegen.cache import cached
for number in [*range(8)] * 40:
    content = bytes([number]) * 50_000
    assert cached(lambda: content, str(number)) == content"""
    with ThreadPoolExecutor() as pool:
        list(pool.map(python, [code] * 2))
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 300_000
