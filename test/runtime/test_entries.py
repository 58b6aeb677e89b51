"""Programs with several entries, which share weights and state."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch

import devir
from devir.cli import main

from support.several_entries import ENTRIES, TALLY, Memory, X, assert_like_eager

ONE = np.ones(2, np.float32)
PLACEMENTS = [
    {},
    {"device": "cuda:0"},
    {"device": "cuda:0", "device_map": {"head": "cuda:1"}},
    {"device": "cpu", "device_map": {"head": "cuda:1"}},
    {"device": "auto"},
]


@pytest.fixture(scope="module")
def compiled():
    return devir.compile(Memory(), entries=ENTRIES)


@pytest.fixture
def program(compiled):
    compiled.reset()
    return compiled


@pytest.mark.parametrize("options", PLACEMENTS, ids=str)
def test_entries_share_state_on_any_devices_and_through_a_file(options, tmp_path):
    model = Memory()
    with devir.emulate_cuda(2):
        program = devir.compile(model, entries=ENTRIES, **options)
        assert_like_eager(program, model)
        program.save(tmp_path / "saved.devir")
        loaded, twin = devir.load(tmp_path / "saved.devir"), copy.deepcopy(model)
        assert_like_eager(program, model)
        assert_like_eager(loaded, twin)
        loaded["recall"].reset()
        assert_like_eager(loaded, Memory())


def test_weights_are_stored_and_held_once(program, tmp_path):
    alone = devir.compile(Memory(), entries={"forward": ENTRIES["forward"]})
    state = Memory().total.nbytes
    assert program.explain().devices["cpu"].weights == alone.explain().devices["cpu"].weights + state
    program.save(tmp_path / "saved.devir")
    assert (tmp_path / "saved.devir").stat().st_size < 1.5 * program.explain().devices["cpu"].weights


def test_a_budget_holds_for_all_entries_together():
    model, budget = Memory(), 200_000
    program = devir.compile(model, entries=ENTRIES, device="cuda:0", memory_budget={0: budget})
    assert any("memory_budget" in each.reason for each in program.explain().copies)
    with devir.emulate_cuda(1, memory=budget):
        assert_like_eager(program, model)
        assert program["remember"].profile(X).peak_bytes["cuda:0"] <= budget


def test_a_call_without_a_name_goes_to_forward_main_or_the_only_entry(program):
    assert program.entries == ("forward", "remember", "recall") and "recall" in program
    torch.testing.assert_close(program(X), Memory()(X))
    only = devir.compile(Memory(), entries={"recall": {}})
    torch.testing.assert_close(only(), Memory().recall())
    several = devir.compile(TALLY)
    for use in (several, several.profile):
        with pytest.raises(devir.Error, match=r"entries 'add', 'read'.*choose one, as in program\['add'\]"):
            use(ONE)
    assert devir.compile(TALLY.replace("@read", "@main"))().tolist() == [0, 0]
    with pytest.raises(KeyError, match="no entry 'step'; it has 'add', 'read'"):
        several["step"]


def test_an_entry_pickles_as_itself(program):
    program["remember"](X)
    torch.testing.assert_close(pickle.loads(pickle.dumps(program["recall"]))(), program["recall"]())


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_entries_that_are_copied_together_share_a_state_of_their_own(copied):
    program = devir.compile(TALLY)
    add, read, whole = copied((program["add"], program["add"]["read"], program))
    add(ONE)
    assert read().tolist() == whole["read"]().tolist() == [1, 1]
    assert program["read"]().tolist() == [0, 0]


def test_a_program_is_freed_with_the_last_of_its_entries():
    program = devir.compile(TALLY)
    read, alive = program["read"], weakref.ref(program)
    del program
    assert read().tolist() == [0, 0]
    del read
    assert alive() is None


def test_one_report_explains_them_all(program):
    whole, parts = program.explain(), [program[name].explain() for name in program.entries]
    assert str(whole) == "\n\n".join(map(str, parts))
    assert whole.devices["cpu"].kernels == sum(part.devices["cpu"].kernels for part in parts)
    assert all(f'"{name}' in whole._page() for name in program.entries)


def test_in_ir_the_public_functions_share_the_state_of_one_name():
    program = devir.compile(TALLY)
    assert program.entries == ("add", "read")
    program["add"](ONE), program["add"](ONE)
    assert program["read"]().tolist() == [2, 2]
    apart = devir.compile(TALLY.replace("%total", "%arg1"))
    apart["add"](ONE)
    assert apart["read"]().tolist() == [0, 0]


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (
            "tensor<3xf32> {devir.state}",
            r"type of the state 'total' is float32\[3\] here, but float32\[2\] in @add",
        ),
        (
            'tensor<2xf32> {devir.state = "w"}',
            "first value of the state 'total' is the weight 'w' here, but zeros",
        ),
    ],
)
def test_functions_must_agree_on_their_state(stated, message):
    with pytest.raises(devir.Error, match=message):
        devir.compile(TALLY + f"func.func @other(%total: {stated}) {{ return }}")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (TALLY, {"entries": ENTRIES}, "each public function is an entry"),
        (Memory(), {"entries": ENTRIES, "args": (X,)}, "each has its own args"),
    ],
    ids=["ir", "args"],
)
def test_options_that_contradict_entries(model, options, message):
    with pytest.raises(devir.Error, match=message):
        devir.compile(model, **options)


def test_the_commands_take_an_entry(tmp_path, capsys):
    (tmp_path / "tally.mlir").write_text(TALLY)
    assert main(["run", str(tmp_path / "tally.mlir")]) == 1
    assert "choose one with --entry" in capsys.readouterr().err
    assert main(["run", str(tmp_path / "tally.mlir"), "--entry", "read"]) == 0
    assert "[0. 0.]" in capsys.readouterr().out
    assert main(["explain", str(tmp_path / "tally.mlir"), "--entry", "add"]) == 0
    assert "read:" not in capsys.readouterr().out
