"""Saved programs."""

import collections
import dataclasses
import gc
import json
import os
import pickle
import random
import runpy
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import devir
from devir.runtime import plan
from devir.runtime.call.pytree import LEAF, Fields, Tree
from devir.runtime.program import Program
from devir.runtime.saved import json_codec

from support.saved_programs import HEADER, IDS, ROOT, TABLE, check_lookup, lookup, python, rewrite


def test_a_loaded_program_is_the_same_and_saves_the_same(program, saved, tmp_path):
    loaded = devir.load(saved)
    check_lookup(loaded)
    assert loaded.convention == program.convention
    assert repr(loaded.plan) == repr(program.plan).replace(f"{ROOT}/test/support/", "")
    pickle.loads(pickle.dumps(loaded)).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()


def test_loading_maps_the_weights_and_imports_no_compiler(saved):
    code = """
import devir, numpy
program = devir.load(sys.argv[1])
program(numpy.array([1]), 1.0)
print("llvmlite" in sys.modules)
print([name for name in ("torch", "torch_mlir", "ml_dtypes", "scipy", "cupy") if name in sys.modules])
print(sys.argv[1] in open("/proc/self/maps").read())"""
    assert python(code, saved).split() == ["False", "[]", "True"]


def test_a_thread_can_load_after_the_main_one_has_returned(saved):
    code = """
import devir, threading
def serve():
    threading.main_thread().join()
    print(type(devir.load(sys.argv[1], threads=2)).__name__)
threading.Thread(target=serve).start()"""
    assert python(code, saved).split() == ["Program"]


def test_saving_over_a_file_leaves_its_loaded_program_working(saved):
    loaded = devir.load(saved)
    loaded.save(saved)
    devir.compile(lookup(-TABLE)).save(saved)
    check_lookup(loaded)
    check_lookup(devir.load(saved), table=-TABLE)


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_runs_out_of_room_or_is_killed_leaves_the_old_file(saved, killed):
    before = saved.read_bytes()
    code = f"""
import devir, os, resource, signal
program = devir.load(sys.argv[1])
if os.fork() == 0:
    signal.signal(signal.SIGXFSZ, (lambda *_: os._exit(9)) if {killed} else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    try:
        program.save(sys.argv[1])
    except devir.Error as error:
        print(error)
else:
    os.wait()"""
    printed = python(code, saved)
    assert saved.read_bytes() == before
    assert printed == ("" if killed else f"cannot write '{saved}': File too large\n")
    assert killed or os.listdir(saved.parent) == [saved.name]


def test_every_cut_and_every_flipped_bit_is_refused(saved):
    whole, rng = saved.read_bytes(), random.Random(0)
    for at in [*range(40), *rng.sample(range(len(whole)), 100), len(whole) - 1]:
        saved.write_bytes(whole[:at])
        with pytest.raises(devir.Error, match="cut short"):
            devir.load(saved)
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :])
        with pytest.raises(devir.Error, match="damaged" if at >= HEADER.size else None):
            devir.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: m["executable"]["entries"][0]["steps"].append({"@": "Teleport"}),
            "'Teleport' that this release",
        ),
        (lambda m: m["executable"]["entries"][0].update(color=1), "field 'color' that this release"),
        (lambda m: m["executable"]["entries"][0].update(slots="many"), "'many' is not of the type"),
        (lambda m: m["executable"]["entries"][0].pop("slots"), "slots"),
        (lambda m: m["weights"]["dict"].clear(), "lacks the weight"),
        (lambda m: m["weights"]["dict"][0][1].update(nbytes=10**9), "outside its data"),
        (lambda m: m["executable"]["code"]["dict"][0][1]["features"].append("avx9000"), "needs avx9000"),
    ],
)
def test_a_file_that_this_release_cannot_follow_is_refused(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(devir.Error, match=message):
        devir.load(saved)


def test_a_newer_version_is_refused_and_a_missing_field_takes_its_default(saved):
    rewrite(saved, lambda manifest: manifest["conventions"]["dict"][0][1].pop("kind"))
    check_lookup(devir.load(saved))
    rewrite(saved, version=3)
    with pytest.raises(devir.Error, match=r"version 3, which is newer .* upgrade devir"):
        devir.load(saved)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (__file__, "not a saved program"),
        ("absent", "No such file"),
        (".", "directory"),
        (3, "expected a path"),
    ],
)
def test_what_is_no_saved_program_is_refused(path, message):
    with pytest.raises(devir.Error, match=message):
        devir.load(path)


@pytest.mark.parametrize("value", [0, True, 2**63 - 1, 2.0, -0.0, float("nan"), -float("inf"), 5e-324])
def test_a_literal_keeps_its_type_and_bits(value):
    text = json.dumps(json_codec.encode(plan.Literal(1, value), bytes.hex), allow_nan=False)
    assert repr(json_codec.Decoder(bytes.fromhex).decode(json.loads(text), plan.Binding).value) == repr(value)


def test_threads_are_saved_only_if_they_were_stated(saved):
    assert b'"threads":null' in saved.read_bytes()
    devir.load(saved, threads=3).save(saved)
    assert devir.load(saved).threads == 3


def test_a_program_moves_to_another_gpu_and_saves_from_there(tmp_path):
    path = tmp_path / "gpu.devir"
    b = devir.Builder()
    devir.compile(b.finish(b.input("x", (8,), device="cpu") + b.constant(TABLE)), device="cuda:0").save(path)
    with devir.emulate_cuda():
        moved = devir.load(path, device_map={"CUDA:0": "cuda:1"})
        assert list(moved.profile(TABLE[1]).peak_bytes) == ["cpu", "cuda:1"]
        moved.save(path)
        np.testing.assert_array_equal(devir.load(path)(TABLE[1]), TABLE[1] + TABLE)
    for device_map, message in [
        ({"cuda:0": "cuda:1"}, "does not use"),
        ({"cuda:1": "cpu"}, "compile it again"),
    ]:
        with pytest.raises(devir.Error, match=message):
            devir.load(path, device_map)


def test_pytorch_nesting_and_constants_survive(tmp_path):
    def model(x, pair, power=2, dtype=torch.float64):
        return collections.OrderedDict(total=(x + pair["y"]).to(dtype) ** power, rest=[x.max(0), None, -0.0])

    x, path = torch.arange(3.0), tmp_path / "model.devir"
    devir.compile(model, (x, {"y": x})).save(path)
    loaded, expected = devir.load(path), model(x, {"y": x})
    got = loaded(x, {"y": x}, dtype=torch.float64)
    assert type(got) is collections.OrderedDict and torch.equal(got["total"], expected["total"])
    assert got["rest"][0].indices == 2 and repr(got["rest"][1:]) == "[None, -0.0]"
    with pytest.raises(devir.Error, match=r"expected torch\.float64"):
        loaded(x, {"y": x}, dtype=torch.float32)


def returning(program, result):
    return Program(
        dataclasses.replace(
            program._contents(), conventions={"main": dataclasses.replace(program.convention, result=result)}
        )
    )


def test_an_output_class_is_used_only_if_it_is_imported(program, monkeypatch):
    tree = Tree.custom("Output", {"rows": LEAF, "centered": LEAF}, dict, "outputs")
    loaded = pickle.loads(pickle.dumps(returning(program, tree)))
    plain = loaded(IDS, 1.0)
    assert type(plain) is Fields and plain.centered is plain["centered"] is plain[1]
    assert list(pickle.loads(pickle.dumps(plain))) == ["rows", "centered"]
    output = dataclasses.make_dataclass("Output", ["loss", "rows", "centered"])
    monkeypatch.setitem(sys.modules, "outputs", types.SimpleNamespace(Output=output))
    assert type(loaded(IDS, 1.0)) is output and loaded(IDS, 1.0).loss is None


def test_a_result_that_is_not_data_is_refused(program):
    with pytest.raises(devir.Error, match=r"result holds torch\.int8"):
        pickle.dumps(returning(program, Tree.of((LEAF, LEAF, torch.int8))))


def test_equal_weights_are_resident_once_and_outlive_their_first_program():
    def address(program):
        return program._executor.weights.residents()["table"].storage.address

    first, second, other = (devir.compile(lookup(table)) for table in (TABLE + 1, TABLE + 1, TABLE + 2))
    assert address(first) == address(second) != address(other)
    del first
    gc.collect()
    check_lookup(second, table=TABLE + 1)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_file_names_no_folder_of_the_machine_that_built_it(device, tmp_path):
    source = tmp_path / "my models: v2" / "model.py"
    source.parent.mkdir()
    source.write_text("""
import torch
def model(x, ids, tag):
    x.reshape(-1).add_(1)
    return torch.nn.functional.embedding(ids, x).sum(0) + torch.nn.LayerNorm(3)(x)[0], tag
""")
    tag, x, sized = "/data/file.txt:1:2", torch.ones(2, 3), (None, {0: torch.export.Dim("n", max=9)}, None)
    model = runpy.run_path(str(source))["model"]
    program = devir.compile(model, (x, torch.tensor([0, 1]), tag), dynamic_shapes=sized, device=device)
    program.save(tmp_path / "saved.devir")
    for folder in (tmp_path, ROOT, sys.prefix, "my models"):
        assert str(folder).encode() not in (tmp_path / "saved.devir").read_bytes()
    with devir.emulate_cuda():
        loaded = devir.load(tmp_path / "saved.devir")
        assert loaded(x, torch.tensor([1]), tag)[1] == tag
        for each, file in ((program, source), (loaded, "model.py")):
            with pytest.raises(devir.ExecutionError, match=f"^{file}:5:"):
                each(x, torch.tensor([2]), tag)


def test_a_loaded_program_holds_no_file_descriptor_and_its_mapping_goes_with_it(saved):
    before = len(os.listdir("/proc/self/fd"))
    programs = [devir.load(saved) for _ in range(3)]
    assert len(os.listdir("/proc/self/fd")) == before
    del programs
    assert str(saved) not in Path("/proc/self/maps").read_text()
