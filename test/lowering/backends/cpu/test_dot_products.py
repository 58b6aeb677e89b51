"""On every instruction set, the narrow GEMMs give what the ops that they were prepared into mean."""

import numpy as np
import pytest

import devir
from devir.dialect import reference
from devir.lowering.backends.cpu.target import named_target
from devir.lowering.framework.manager import run_passes
from devir.lowering.passes.prepare.schedule_kernels import ScheduleKernels
from devir.lowering.pipeline import after_placement, fusing
from devir.runtime.cpu.features import host_features

from support.arm import needs_arm, run_on_arm
from support.programs import assert_same

BEST = "x86-64-v4+avx512vnni+avx512bf16"
AMX = f"{BEST}+amx-int8+amx-bf16"
# The error against float32 that one product may have, as a part of the largest result.
ERRORS = {"bf16": 0.01, "int8": 0.02, "int4": 0.15}


def data(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def linear(columns):
    return lambda b, x: x @ b.constant(data(x.shape[-1], columns), name="w") + 1


def after_relu(b, x):
    return linear(70)(b, x.relu())


def gate(b, x):
    first, second = (x @ b.constant(data(x.shape[-1], 128) + shift, name=f"w{shift}") for shift in (0, 0.01))
    return first + second


def from_the_left(b, x):
    return b.constant(data(20, x.shape[0]), name="w") @ x


def convolution(b, x):
    return x.convolution(b.constant(data(24, x.shape[1], 3, 2), name="w"), stride=(2, 1), padding=1)


class Case:
    """With `rows`, the first dimension is symbolic, and takes those sizes."""

    def __init__(self, build, shape, precision, target, rows=()):
        b = devir.Builder()
        sizes = (b.size("rows", example=shape[0]), *shape[1:]) if rows else shape
        self.plain = b.finish(build(b, b.input("x", sizes, "float32")))
        self.module = devir.to_ir(self.plain, quantize=precision, target=target, device="cpu")
        self.program, self.precision = devir.compile(self.module), precision
        self.calls = [[data(count, *shape[1:])] for count in rows or shape[:1]]

    def check(self, results):
        run_passes(self.module, fusing())
        for call, found in zip(self.calls, results, strict=True):
            assert_same(found, reference.evaluate(self.module, *call)[0], 2e-5)
            assert_same(found, reference.evaluate(self.plain, *call)[0], ERRORS[self.precision])

    def run(self):
        self.check([self.program(*call) for call in self.calls])


def require(target):
    wanted = named_target(target)
    if not host_features().issuperset(wanted.features + wanted.extensions):
        pytest.skip(f"this CPU cannot run {target}")


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("target", [BEST, "x86-64-v4", "x86-64-v3+avxvnni", "x86-64-v3", "x86-64-v2"])
def test_every_instruction_set(target, precision):
    require(target)
    for build in linear(70), after_relu:
        Case(build, (7, 204), precision, target).run()


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("is_unsigned", [False, True])
@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "x86-64-v2"])
def test_the_largest_codes_do_not_saturate(target, is_unsigned, precision):
    require(target)
    weight = np.tile(np.float32([1, -1]), (128, 8))
    weight[0] *= -1

    def build(b, x):
        return (x.relu() if is_unsigned else x) @ b.constant(weight, name="w")

    case = Case(build, (3, 128), precision, target)
    case.calls = [[np.tile(np.float32([[1, 1], [-1, -1], [1, 0.5]]), 64)]]
    case.run()


@pytest.mark.parametrize(
    ("before", "codes"),
    [
        (lambda x: x.relu(), "uint8"),
        (lambda x: (x.relu() + x.exp()).pad(0, 1, 0), "uint8"),
        (lambda x: x.maximum(0).minimum(6), "uint8"),
        (lambda x: x.maximum(-1), "int8"),
        (lambda x: x.relu() + x, "int8"),
        (lambda x: x.relu() * -2, "int8"),
        (lambda x: x.relu() - 1, "int8"),
    ],
)
def test_an_input_that_is_never_negative_has_no_sign_bit(before, codes):
    case = Case(lambda b, x: linear(16)(b, before(x)), (2, 64), "int8", None)
    case.run()
    assert f'input_codes = "{codes}"' in str(case.module)


@pytest.mark.parametrize(
    ("build", "shape", "precision", "rows"),
    [
        (linear(40), (3, 128), "int8", (0, 1, 2, 3, 20)),
        (linear(40), (3, 128), "int8", (95, 96, 97, 200)),
        (linear(40), (1, 131), "bf16", ()),
        (linear(40), (1, 1100), "bf16", ()),
        (linear(1), (2, 3, 33), "int8", ()),
        (linear(64), (13, 9000), "int8", ()),
        (linear(64), (13, 9002), "bf16", ()),
        (gate, (1, 192), "int4", ()),
        (from_the_left, (96, 5), "int4", ()),
        (convolution, (2, 35, 5, 4), "int8", ()),
        (convolution, (2, 35, 5, 4), "bf16", ()),
    ],
)
def test_awkward_shapes(build, shape, precision, rows):
    Case(build, shape, precision, None, rows).run()


def test_only_a_weight_beyond_the_caches_is_prefetched_in_several_pages():
    for columns, pages in (48, 1), (1200, 8):
        case = Case(linear(columns), (1, 1024), "bf16", "x86-64-v2")
        case.run()
        run_passes(case.module, [ScheduleKernels()])
        assert f"pages_ahead = {pages}" in str(case.module)


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize(
    ("build", "shape", "rows"),
    [
        (linear(70), (7, 204), (0, 1, 2, 15, 31, 32, 33, 97)),
        (after_relu, (200, 66), ()),
        (linear(48), (45, 9002), ()),
        (gate, (19, 192), ()),
        (convolution, (2, 35, 9, 6), (1, 3)),
        (convolution, (1, 1100, 9, 8), ()),
    ],
)
def test_amx(build, shape, rows, precision):
    """Its kernels are generated on any machine."""
    case = Case(build, shape, precision, AMX, rows)
    assert any(name.startswith("amx") for name in case.program._executor.executable.code["cpu"].features)
    require(AMX)
    case.run()


@needs_arm
@pytest.mark.parametrize("target", ["armv8-a", "armv8-a+dotprod+bf16"])
def test_on_arm(target, tmp_path):
    shapes = {linear(70): (7, 204), after_relu: (7, 204), gate: (1, 192), convolution: (2, 35, 5, 4)}
    cases = [Case(*item, precision, target) for item in shapes.items() for precision in ERRORS]
    results = run_on_arm(tmp_path, [(case.program, case.calls) for case in cases])
    for case, found in zip(cases, results, strict=True):
        case.check(found)


def test_a_nan_reaches_only_its_own_row_and_zeros_stay_zero():
    x = data(3, 64)
    x[0, 5], x[1] = np.nan, 0
    found = Case(linear(16), x.shape, "int8", None).program(x)
    assert np.isnan(found[0]).all() and (found[1] == 1).all() and np.isfinite(found[2]).all()


@pytest.mark.parametrize(
    ("precision", "needed"), [(None, set()), ("bf16", {"avx512bf16"}), ("int4", {"avx512vnni"})]
)
def test_a_program_needs_only_the_extensions_that_it_uses(precision, needed):
    code = Case(linear(16), (1, 96), precision, BEST).program._executor.executable.code["cpu"]
    assert set(code.features) - set(named_target(BEST).features) == needed


def test_lowered_kernels_are_refused_on_a_target_without_their_instruction():
    module = Case(linear(16), (1, 96), "int8", BEST).module
    run_passes(module, after_placement())
    with pytest.raises(devir.Error, match="avx512vnni, which the target x86-64-v3 lacks"):
        devir.compile(module, target="x86-64-v3")


def test_an_input_that_was_rounded_for_vnni_is_refused_where_it_could_saturate():
    module = Case(linear(16), (1, 96), "int8", BEST).module
    run_passes(module, fusing())
    with pytest.raises(devir.Error, match="was packed for a dot product of int8 that x86-64-v4 lacks"):
        devir.compile(module, target="x86-64-v4")


def test_an_unknown_extension():
    with pytest.raises(devir.Error, match=r"the most that x86-64-v3 takes is x86-64-v3\+avxvnni"):
        named_target("x86-64-v3+avx512vnni")
