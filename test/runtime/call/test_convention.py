import collections
import dataclasses
import math

import pytest

import devir
from devir.runtime.call.convention import CallingConvention, Parameter
from devir.runtime.call.pytree import LEAF, Tree

Pair = collections.namedtuple("Pair", "low high")

CONVENTION = CallingConvention(
    (
        Parameter("x"),
        Parameter("state", Tree.of({"a": [LEAF, 0.0], "b": Pair(LEAF, LEAF)})),
        Parameter("mask", Tree.of(None)),
        Parameter("scale", Tree.of(2), is_default=True),
        Parameter("mode", Tree.of("sum"), keyword_only=True),
    ),
    LEAF,
)
STATE = {"b": Pair(3, 4), "a": [2, 0.0]}


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((1, STATE), {}), ((1, STATE, None, 2), {}), ((), {"state": STATE, "scale": 2, "x": 1})],
)
def test_leaves_come_in_the_order_of_the_parameters(args, kwargs):
    assert CONVENTION.flatten(args, kwargs | {"mode": "sum"}) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1, STATE), {}, r"'mode' is missing.*takes \(x, state, mask=None, scale=2, mode='sum'\)"),
        ((1, STATE, None, 2, "sum"), {}, "at most 4 positional arguments, got 5"),
        ((1, STATE), {"y": 1}, "no argument 'y'"),
        ((1, STATE), {"x": 1}, "'x' came both by position and by name"),
        ((1, STATE), {"mode": "mean"}, "'mode': expected 'sum', which was fixed when compiling, got 'mean'"),
        ((1, STATE, 5), {}, "'mask': expected None"),
        ((1, STATE, None, 2.0), {}, "'scale': expected 2, .* got 2.0"),
        ((1, STATE | {"a": [2, -0.0]}), {}, r"state\['a'\]\[1\]': expected 0.0, .* got -0.0"),
        ((1, STATE | {"b": (3,)}), {}, "expected a Pair of length 2, got a tuple of length 1"),
        ((1, {"a": 1}), {}, r"expected a dict with the keys \['a', 'b'\], got a dict with the keys \['a'\]"),
    ],
)
def test_bad_calls_name_the_argument(args, kwargs, message):
    with pytest.raises(devir.Error, match=message):
        CONVENTION.flatten(args, kwargs)


def test_a_nan_constant_matches_nan():
    convention = CallingConvention((Parameter("fill", Tree.of(math.nan)), Parameter("x")), LEAF)
    assert convention.flatten((float("nan"), 1), {}) == [1]


@pytest.mark.parametrize(
    ("parameters", "count"),
    [
        ((Parameter("x"), Parameter("y"), Parameter("mask", Tree.of(None))), 2),
        ((Parameter("mask", Tree.of(None)), Parameter("x")), None),
        ((Parameter("x"), Parameter("n", Tree.of(2))), None),
        ((Parameter("x", Tree.of([LEAF])),), None),
        ((Parameter("x", keyword_only=True),), None),
    ],
)
def test_flattening_is_skipped_only_where_it_would_change_nothing(parameters, count):
    assert CallingConvention(parameters, LEAF).flat_count == count


def test_results_are_nested():
    value = Tree.of((LEAF, {"a": [LEAF, None], 3: Pair(LEAF, "c")})).unflatten(iter([1, 2, 3]))
    assert value == (1, {"a": [2, None], 3: (3, "c")})
    assert type(value[1][3]) is Pair


def test_a_namedtuple_is_rebuilt_without_its_class():
    tree = dataclasses.replace(Tree.of(Pair(LEAF, LEAF)), build=None)
    assert repr(tree.unflatten(iter([1, 2]))) == "Pair(low=1, high=2)"


@dataclasses.dataclass
class Output:
    logits: int


def test_a_custom_container_is_built_by_its_callable_or_else_is_a_dict():
    tree = Tree.custom("Output", {"logits": LEAF}, lambda fields: Output(**fields))
    assert tree.unflatten(iter([1])) == Output(1)
    assert dataclasses.replace(tree, build=None).unflatten(iter([1])) == {"logits": 1}
    assert CallingConvention((Parameter("x", tree),), LEAF).flatten([Output(5)], {}) == [5]
