"""Calling conventions, sizes, weights, locations, writes in place, and refusals."""

import collections
import inspect
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, ExportedProgram

import devir
from devir.dialect.diagnostics import module_path_of, position_of
from devir.dialect.function.signature import Signature
from devir.dialect.symbolic.sizes import Symbol
from devir.frontend.model import import_model
from devir.frontend.torch_internals import FakeTensorMode

from support.eager import assert_same, check, imported, operations

X = torch.arange(12.0).reshape(4, 3)
Pair = collections.namedtuple("Pair", "low high")


def signature_of(module):
    with module.editing():
        return Signature.read(module.entry())


def refusals(model, *args, **options):
    """Each message, with the source of the line that it points at."""
    with pytest.raises(devir.Error) as caught:
        import_model(model, args, **options)
    lines = inspect.getsource(inspect.getmodule(refusals)).splitlines()
    return [(each.message, lines[each.position.line - 1].strip()) for each in caught.value.diagnostics]


def test_nested_arguments_and_results():
    def model(pair, flag=False, extra=None, *, named, scale=2):
        return {"sum": Pair(pair[0] + pair[1]["b"], None), "rest": [named * scale, extra, 3]}

    run = imported(model, (X, {"b": X}), kwargs={"named": X, "extra": X})
    assert signature_of(run.module).names == ["pair[0]", "pair[1]['b']", "extra", "named"]
    args = (X, {"b": X * 2}), False, X * 3
    assert_same(run(*args, named=-X, scale=2), model(*args, named=-X))
    with pytest.raises(devir.Error, match="'scale': expected 2"):
        run(*args, named=X, scale=3)


def test_builtins_methods_and_variadic_functions():
    check(torch.add, X, X + 1)
    check(nn.Linear(3, 2).forward, X)
    check(lambda *xs: xs[0] - xs[1], X, X + 1)
    check(lambda x: x, X)
    check(lambda: torch.ones(2))


def test_numpy_and_devir_examples():
    run = imported(lambda a, b: a * b, X.numpy()[::-1], devir.tensor(np.ones(3, np.int32)))
    assert_same(run(X, torch.tensor([1, 2, 3]).int()), X * torch.tensor([1, 2, 3]))
    assert "devir.mul_tensor" in operations(run.module)


def test_dims_keep_their_names_ranges_and_examples():
    rows = Dim("rows", min=2, max=9)
    shapes = {0: rows}, {0: 2 * rows + 1, 1: Dim.AUTO}
    module, _ = import_model(lambda x, y: x.sum() + y, (X, torch.ones(9, 5)), dynamic_shapes=shapes)
    x, y = signature_of(module).types
    assert x.shape == (Symbol("rows", 2, 9, 4).expr, 3)
    assert y.shape == (2 * x.shape[0] + 1, Symbol("y_1", example=5).expr)


def test_a_derived_dim_without_its_root():
    def model(x):
        return x.reshape(-1, 6), x.shape[0] // 2

    run = imported(model, X, dynamic_shapes=({0: 2 * Dim("half")},))
    assert_same(run(X[:2]), model(X[:2]))
    with pytest.raises(devir.Error, match=r"x_0 must be 2\*n for a whole n, but x_0 is 3"):
        run(X[:3])


def test_sizes_as_values():
    def model(x, n):
        rows = x.shape[0]
        return x / rows**0.5, x * n, torch.arange(n) + rows, x[: (rows + 1) // 2], x.long() * (rows / 8), rows

    run = imported(model, X, 5, dynamic_shapes=({0: Dim.DYNAMIC}, Dim.DYNAMIC))
    assert_same(run(X.repeat(2, 1)[:7], 3), model(X.repeat(2, 1)[:7], 3))


@pytest.mark.parametrize("rows", [0, 1])
def test_sizes_below_two(rows):
    def model(x):
        return x.view(x.shape[0], -1, 1).softmax(1) if x.shape[1] else x

    assert_same(imported(model, X, dynamic_shapes=({0: Dim.AUTO},))(X[:rows]), X[:rows, :, None].softmax(1))


def test_squeezing_a_symbolic_size_of_one_is_rejected():
    run = imported(lambda x: x.squeeze(), X, dynamic_shapes=({0: Dim("rows")},))
    with pytest.raises(devir.Error, match="rows cannot be 1"):
        run(X[:1])


class Even(nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] % 2 == 0 else x


@pytest.mark.parametrize("route", ["model", "deferred", "saved"])
def test_what_tracing_assumed_is_checked(route):
    shapes = ({0: Dim.AUTO},)
    if route == "model":
        run = imported(Even(), X, dynamic_shapes=shapes)
    else:
        defers = route == "deferred"
        program = torch.export.export(
            Even(), (X,), dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=defers
        )
        run = imported(program if defers else saved_and_loaded(program))
    assert_same(run(X[:2]), X[:2] + 1)
    with pytest.raises(devir.Error, match=r"traced for sizes with \(x_0 % 2\) == 0, but x_0 is 3"):
        run(X[:3])


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def doubled(x):
    return x * 2


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(12, 12), nn.Identity())
        self.head = nn.Linear(12, 12, bias=False)
        self.head.weight = self.inner[0].weight

    def forward(self, x):
        return doubled(self.head(self.inner(x)))


def test_weights_are_shared_and_ops_are_located():
    model = Tied()
    run = imported(model, X.flatten())
    assert_same(run(X.flatten()), model(X.flatten()))
    assert list(run.module.weights) == ["inner.0.weight"]
    assert np.shares_memory(run.module.weights["inner.0.weight"], model.head.weight.detach().numpy())
    ops = operations(run.module)
    assert [module_path_of(op.location) for op in ops["devir.weight"]] == ["inner.0"]
    assert [module_path_of(op.location) for op in ops["devir.matmul"]] == ["inner.0", "head"]
    lines = [position_of(ops[name][0].location).line for name in ("devir.mul_tensor", "devir.matmul")]
    assert lines == [doubled.__code__.co_firstlineno + 1, Tied.forward.__code__.co_firstlineno + 1]
    listed = [path.value for path in run.module.entry().attributes["devir.modules"]]
    assert listed == ["inner", "inner.0", "inner.1", "head"]


def test_pytorchs_own_modules_are_located_at_the_call():
    module, _ = import_model(nn.Tanh(), (X,))
    assert position_of(operations(module)["devir.tanh"][0].location).file == __file__


def test_unshared_writes_need_no_second_trace(monkeypatch):
    def model(x):
        y = (x - 5).relu_()
        y += x
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            y[y > 9] = 0
        return y.masked_fill_(x < 1, 7).unsqueeze_(0)

    monkeypatch.delattr(ExportedProgram, "run_decompositions")
    check(model, X)


class Writes(nn.Module):
    def forward(self, x):
        y = x.clone()
        row = y[1]
        y.mul_(2)
        y[:, 1:] += x[:, :2]
        half = x.half()
        half += x / 3
        return y, row, half


def test_writes_are_seen_through_views():
    check(Writes(), X)
    assert_same(imported(saved_and_loaded(torch.export.export(Writes(), (X,))))(X), Writes()(X))


def test_autocast():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x.T

    check(model, X)


@torch.library.custom_op("devir_test::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


mystery.register_fake(torch.empty_like)


def test_one_error_lists_all_that_cannot_be_compiled():
    def model(x):
        a = mystery(x)
        b = nn.functional.dropout(a)
        c = torch.rand_like(b)
        d = c[c > 0] * 2
        e = torch.fft.fft(c).real
        f = c.tril(c.argmax().item())
        return mystery(d), e, f

    expected = [
        ("devir_test.mystery is not supported", "a = "),
        ("aten.dropout draws random numbers", "b = "),
        ("aten.rand_like draws random numbers", "c = "),
        ("aten.index.Tensor has a shape that depends on data", "d = "),
        ("aten.fft_fft has complex numbers", "e = "),
        ("aten.tril takes its 'diagonal' from a tensor's value", "f = "),
        ("devir_test.mystery is not supported", "return "),
    ]
    found = refusals(model, X)
    assert [
        (m[: len(a)], line[: len(b)]) for (m, line), (a, b) in zip(found, expected, strict=True)
    ] == expected


def test_exports_failures_keep_their_cause_and_line():
    def model(x):
        return x if x.sum() > 0 else -x

    ((message, line),) = refusals(model, X)
    assert "depends on a tensor's values" in message and line.startswith("return x if")
    with pytest.raises(devir.Error, match="cannot trace the model: ZeroDivisionError") as caught:
        import_model(lambda x: x * (1 // 0), (X,))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (3, (), "cannot compile a int"),
        (doubled, X, r"args=\(x,\)"),
        (doubled, (), "missing a required argument: 'x'"),
        (doubled, (X.to_sparse(),), "sparse"),
        (doubled, (X.cfloat(),), "complex64"),
        (nn.Linear(3, 3, device="meta"), (X,), "'weight' has no data"),
    ],
)
def test_bad_arguments(model, args, message):
    with pytest.raises(devir.Error, match=message):
        import_model(model, args)


@pytest.mark.parametrize("without_data", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_an_exported_program_without_weights_is_refused(without_data):
    with without_data():
        model, x = nn.Linear(3, 3), torch.ones(3)
    with pytest.raises(devir.Error, match="'weight' is a meta or fake tensor"):
        import_model(torch.export.export(model, (x,)))


def test_legacy_constructors_make_constants():
    check(lambda x: x * torch.FloatTensor([1, 2, 3]) + torch.LongTensor([2]) + torch.Tensor([0.5]), X)


def test_a_size_that_tracing_fixes_late_decomposes_like_a_number():
    def model(x):
        early = x.tensor_split([x.shape[1]], 1)[0]
        return early + x.tensor_split([len(x[0])], 1)[0]

    assert_same(imported(model, X, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))(X), model(X))


def test_a_branch_on_data_prints_nothing(capsys):
    refusals(lambda x: x if x.sum() > 0 else -x, X)
    assert "def forward" not in capsys.readouterr().err


@pytest.mark.parametrize("factor", [0.6, 1.1, 1.7])
def test_a_dynamic_size_times_a_decimal_rounds_as_in_python(factor):
    def model(x):
        return x.new_ones(torch.sym_int(x.shape[0] * factor))

    run = imported(model, torch.ones(20), dynamic_shapes=({0: Dim.AUTO},))
    assert [len(run(torch.ones(n))) for n in range(5, 300)] == [int(n * factor) for n in range(5, 300)]


def test_an_integer_linspace_rounds_its_ends_first():
    check(lambda x: [torch.linspace(4.3, 1, steps, dtype=torch.int64) for steps in (0, 1, 2, 50)], X)


def test_a_size_may_be_compared_with_the_greatest_int64():
    def model(x):
        return x + 1 if x.shape[0] * x.shape[1] <= 2**63 - 1 else x

    assert_same(imported(model, X, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))(X), X + 1)
