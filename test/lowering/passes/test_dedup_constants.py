import numpy as np

from devir import Builder
from devir.dialect.constants import Weights
from devir.dialect.parse import reader
from devir.dialect.reference import evaluate
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.passes.normalize import dedup_constants
from devir.lowering.passes.normalize.dedup_constants import DedupConstants

DATA = np.arange(100, dtype=np.float32)


def deduplicated(*constants):
    """A module of these (data, name, device), and for each result the first that is the same value."""
    builder = Builder()
    module = builder.finish(
        *(builder.constant(data, device=device, name=name) for data, name, device in constants)
    )
    run_passes(module, [DedupConstants()], [verify_each])
    for result, (data, _, _) in zip(evaluate(module), constants, strict=True):
        assert (result.dtype, result.shape, result.tobytes()) == (data.dtype, data.shape, data.tobytes())
    returned = list(module.entry().entry_block.operations[-1].operands)
    return module, [returned.index(value) for value in returned]


def test_weights_and_constants_merge_and_unused_weights_go():
    module, firsts = deduplicated(
        (DATA, "a", "cpu"), (DATA, None, "cpu"), (DATA, "b", "cpu"), (DATA, "c", "cuda:0")
    )
    assert firsts == [0, 0, 0, 3]
    assert list(module.weights) == ["a", "c"]


def test_every_byte_counts():
    zeros = np.zeros(100, np.float32)
    minus_zero_last, nans = np.r_[zeros[1:], np.float32(-0.0)], zeros + np.nan
    arrays = [
        zeros,
        minus_zero_last,
        zeros.view(np.int32),
        zeros.reshape(10, 10),
        nans,
        nans.copy(),
        zeros + 1,
    ]
    _, firsts = deduplicated(
        *((data, f"w{at}", "cpu") for at, data in enumerate(arrays)), (zeros, None, "cpu")
    )
    assert firsts == [0, 1, 2, 3, 4, 4, 6, 0]


def test_values_on_different_devices_are_not_even_read(monkeypatch):
    read = []
    bits = dedup_constants._Constant.bits.func
    monkeypatch.setattr(
        dedup_constants._Constant, "bits", property(lambda self: read.append(self) or bits(self))
    )
    devices = ["cpu", "cuda:0", "cuda:1", "cuda", None]
    for names in (["a", "b", "c", "d", "e"], [None] * 5):
        _, firsts = deduplicated(*((DATA, name, device) for name, device in zip(names, devices, strict=True)))
        assert firsts == [0, 1, 2, 3, 4]
    assert not read
    deduplicated((DATA, "a", "cpu"), (DATA, "b", "cpu"))
    assert read


def test_each_weight_is_hashed_at_most_once(monkeypatch):
    hashed = []
    digest = dedup_constants.digest
    monkeypatch.setattr(dedup_constants, "digest", lambda data: hashed.append(data) or digest(data))
    alike = [np.r_[DATA, np.float32(last)] for last in range(20)]
    deduplicated(*((data, f"w{at}", "cpu") for at, data in enumerate(alike)), (alike[0], "w0", "cpu"))
    assert len(hashed) == len(alike)


def test_functions_share_a_key_but_no_value():
    module = reader.parse(
        "".join(
            f"""func.func @{key}() -> tensor<100xf32> {{
              %0 = "devir.weight"() {{key = "{key}"}} : () -> tensor<100xf32>
              return %0 : tensor<100xf32>
            }}"""
            for key in "ab"
        )
    )
    module.weights = Weights({"a": DATA, "b": DATA.copy()})
    run_passes(module, [DedupConstants()], [verify_each])
    assert str(module).count('key = "a"') == 2
    assert list(module.weights) == ["a"]


def test_a_different_constant_under_a_taken_name_is_renamed():
    weights = Weights({"w_1": DATA + 5})
    others = [-DATA, DATA.view(np.int32), DATA.reshape(10, 10)]
    assert [weights.add("w", data) for data in (DATA, *others)] == ["w", "w_2", "w_3", "w_4"]
    assert [weights.add("w", data.copy()) for data in (DATA, *others)] == ["w", "w_2", "w_3", "w_4"]
    assert weights["w"] is DATA
    assert weights["w_2"] is others[0]


def test_a_pruned_name_that_is_taken_again_keeps_its_new_data():
    weights = Weights({"w": DATA})
    renamed = weights.add("w", DATA + 1)
    weights.keep_only({"w"})
    weights.add(renamed, DATA + 2)
    np.testing.assert_array_equal(weights[weights.add("w", DATA + 1)], DATA + 1)
