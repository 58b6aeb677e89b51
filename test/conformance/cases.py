"""Samples of PyTorch's OpInfo database, and when a result counts as eager's."""

import copy
from dataclasses import dataclass

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import DecorateInfo, OpInfo, SampleInput
from torch.utils import _pytree as pytree

ENTRIES = {entry.full_name: entry for entry in op_db}
DTYPES = ("float32", "int64", "bool", "float16", "bfloat16")
# PyTorch does not say which of equal elements these point to.
_ANY_OF_EQUALS = {"topk", "kthvalue", "median", "nanmedian", "mode"}


def supports(name, dtype):
    return getattr(torch, dtype) in ENTRIES[name].supported_dtypes("cpu")


def evenly(items, count):
    """The middles of `count` equal parts."""
    if len(items) <= count:
        return items
    return [items[(2 * part + 1) * len(items) // (2 * count)] for part in range(count)]


@dataclass
class Case:
    entry: OpInfo
    dtype: torch.dtype
    number: int
    sample: SampleInput

    def __post_init__(self):
        self._leaves, self._nesting = pytree.tree_flatten(
            (self.sample.input, self.sample.args, self.sample.kwargs),
            is_leaf=lambda leaf: isinstance(leaf, torch.Size),
        )

    def tensors(self):
        """New copies, with the sample's strides and offsets."""
        return [copy.deepcopy(leaf.detach()) for leaf in self._leaves if torch.is_tensor(leaf)]

    def call(self, tensors, dtype=None):
        """`dtype` replaces the sample's own where that is an argument."""
        given = iter(tensors)
        leaves = (dtype if dtype and leaf is self.dtype else leaf for leaf in self._leaves)
        first, args, kwargs = self._nesting.unflatten(
            [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        )
        return pytree.tree_leaves(self.entry.op(first, *args, **kwargs))

    def runs_in_eager(self):
        try:
            self.expected = self.call(self.tensors())
        except Exception:
            return False
        return True

    def compare(self, results):
        """Raises AssertionError unless they agree with eager's. True if that took the float64 result."""
        assert len(results) == len(self.expected), "the number of results differs"
        pairs = list(enumerate(zip(results, self.expected, strict=True)))
        if self.entry.name in _ANY_OF_EQUALS and len(results) == 2:
            self._check_places(*results)
            pairs.pop()
        needed_float64 = False
        for position, (got, expected) in pairs:
            if not torch.is_tensor(expected):
                assert got == expected, f"{got} is not {expected}"
            elif self.entry.has_nondeterministic_output or "empty" in self.entry.name:
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype), "the type differs"
            else:
                try:
                    self._assert_close(got, expected)
                except AssertionError:
                    if not self._is_as_accurate(got, expected, position):
                        raise
                    needed_float64 = True
        return needed_float64

    def _assert_close(self, got, expected):
        rtol, atol = tolerances(self.entry, expected.dtype)
        torch.testing.assert_close(got, expected, rtol=rtol, atol=atol, equal_nan=True)

    def _is_as_accurate(self, got, expected, position):
        """PyTorch's rule for its own decompositions: no further from the float64 result than eager is."""
        if not expected.is_floating_point() or (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return False
        wide = [x.double() if x.is_floating_point() else x for x in self.tensors()]
        try:
            exact = self.call(wide, torch.float64 if self.dtype.is_floating_point else None)[position]
        except RuntimeError:
            return False
        rtol, atol = tolerances(self.entry, expected.dtype)
        worst = (expected.double() - exact).abs().nan_to_num(0, 0).max()
        is_close = torch.isclose(got, expected, rtol, atol, equal_nan=True)
        # Where eager's 16-bit steps overflow, the float64 result itself is what counts.
        is_close |= ~expected.isfinite() & torch.isclose(got.double(), exact.double(), rtol, atol)
        return bool((is_close | ((got.double() - exact).abs() <= worst)).all())

    def _check_places(self, values, places):
        x, (_, expected) = self.sample.input, self.expected
        assert (places.shape, places.dtype) == (expected.shape, expected.dtype), "the indices' type differs"
        if torch.equal(places, expected):
            return
        position = int(self.entry.name in ("topk", "kthvalue"))
        dim = self.sample.kwargs.get("dim", (*self.sample.args[position:], -1)[0])
        places = places if places.ndim == x.ndim else places.unsqueeze(dim)
        self._assert_close(x.gather(dim, places).reshape(values.shape), values)
        assert places.sort(dim).values.diff(dim=dim).all(), "an index repeats"


def cases_of(name, dtype, count):
    """Up to `count` samples that eager can run, and how many samples there are."""
    entry, dtype = ENTRIES[name], getattr(torch, dtype)
    torch.manual_seed(0)
    samples = list(enumerate(entry.sample_inputs("cpu", dtype)))
    chosen = (Case(entry, dtype, *numbered) for numbered in evenly(samples, count))
    return [case for case in chosen if case.runs_in_eager()], len(samples)


def tolerances(entry, dtype):
    """Those of `assert_close`, or the widest that the entry declares for the CPU."""
    rtol, atol = default_tolerances(dtype)
    for info in entry.decorators:
        is_scoped = isinstance(info, DecorateInfo)
        if is_scoped and not (info.active_if and info.device_type in (None, "cpu")):
            continue
        for decorator in info.decorators if is_scoped else [info]:
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
    return rtol, atol
