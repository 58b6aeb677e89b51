"""`torch.compile(model, backend="devir")` against eager PyTorch."""

import copy
import math
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import devir

pytestmark = pytest.mark.filterwarnings("error:devir runs")


def compiled(model, **options):
    return torch.compile(model, backend="devir", **options)


def mlp():
    return nn.Sequential(nn.Linear(8, 40), nn.GELU(), nn.LayerNorm(40), nn.Linear(40, 3))


def test_it_needs_no_import():
    code = "import torch; print(torch.compile(lambda x: x * 2 + 1, backend='devir')(torch.ones(2)).tolist())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[3.0, 3.0]"


def test_a_diagonal_of_dynamic_size_is_filled_by_a_program(programs):
    def model(x):
        return (x * 2).fill_diagonal_(0) + 1

    x = torch.randn(4, 7)
    assert_close(compiled(model, dynamic=True)(x), model(x))
    assert len(programs) == 1


def test_graph_breaks_keep_views_and_writes(programs):
    def model(x):
        y = x.add_(1) * 2
        row, column = x[1], y.t()[0]
        if y.sum() > 0:
            row.mul_(3)
            column.neg_()
        return y, row

    ours, theirs = torch.ones(2, 3), torch.ones(2, 3)
    got = compiled(model)(ours)
    assert_close((got, ours), (model(theirs), theirs))
    assert len(programs) == 2 and got[1].data_ptr() == ours[1].data_ptr()


@pytest.mark.parametrize(
    "write",
    [
        lambda a, b: a.add_(1),
        lambda a, b: a.data.add_(1),
        lambda a, b: torch._foreach_add_([a, b], 1),
        lambda a, b: torch.ops.aten._foreach_neg_.default([b]),
        lambda a, b: nn.functional.batch_norm(torch.eye(3), a, torch.ones(3), training=True),
        lambda a, b: torch.batch_norm(torch.eye(3), None, None, torch.ones(3), b, True, 0.1, 1e-5, False),
    ],
)
def test_aliased_inputs_that_are_written(write):
    def model(a, b):
        write(a, b)
        return a * b

    ours, theirs = torch.arange(4.0), torch.arange(4.0)
    with pytest.warns(UserWarning, match="may overlap"):
        got = compiled(model)(ours[:3], ours[1:])
    assert_close((got, ours), (model(theirs[:3], theirs[1:]), theirs))


def test_as_strided_sees_the_gaps_of_an_input_that_is_written():
    def model(x):
        return x.neg_().as_strided((3,), (1,)).add_(1) * 2

    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    with pytest.warns(UserWarning, match="may overlap"):
        assert_close((compiled(model)(ours[::2]), ours), (model(theirs[::2]), theirs))


def test_a_view_of_a_written_input_with_gaps_stays_a_view_under_autocast():
    def model(x):
        x.zero_()
        return x.flatten().add_(1)

    ours, theirs = (torch.arange(16.0).view(2, 8)[:, ::2] for _ in range(2))
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="not contiguous"):
        assert_close((compiled(model, dynamic=True)(ours), ours), (model(theirs), theirs))


def test_a_list_of_overlapping_views_that_is_written_with_gradients():
    def model(x, weight):
        y = x * 2
        torch._foreach_add_([y[:3], y[1:]], 1)
        return y * weight

    inputs = torch.arange(4.0), torch.ones(1, requires_grad=True)
    with pytest.warns(UserWarning, match="may overlap"):
        assert_close(compiled(model)(*inputs), model(*inputs))


@pytest.mark.parametrize("needs_grad", [False, True])
def test_dynamic_sizes_and_integers(programs, needs_grad):
    def model(x, n, scale):
        y = torch.cat([x, x * n]).flatten() * scale
        return y.view(2, -1) + torch.arange(x.numel()), x.shape[0] * 2 + n, x.shape[1] / 2

    fast = compiled(model, dynamic=True)
    for rows, columns, n in [(3, 4, 5), (6, 2, -7), (9, 5, 11)]:
        x = torch.randn(rows, columns, requires_grad=needs_grad)
        got, expected = fast(x, n, 0.5), model(x, n, 0.5)
        assert_close(got, expected)
        if needs_grad:
            assert_close(*(torch.autograd.grad(each[0].square().sum(), x) for each in (got, expected)))
    assert len(programs) == 1 + needs_grad


@torch.no_grad()
def test_results_have_eagers_strides():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True)).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 6, 5)
    assert_close(compiled(model)(x), model(x), check_stride=True)


@torch.no_grad()
def test_options(programs):
    model, x = mlp(), torch.randn(2, 8)
    with devir.emulate_cuda():
        assert_close(
            compiled(model, options={"device": "cuda", "threads": 1, "pack_weights": False})(x), model(x)
        )
    assert programs[0].threads == 1 and len(programs[0].plan.arguments) == 7
    assert programs[0]._executor.executable.code["cuda"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fast": True}, "no option 'fast'; the options are device"),
        ({"threads": 0}, "threads=0"),
        ({"target": "z80"}, "z80"),
        ({"gpu_target": "sm_10"}, "sm_10"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(devir.Error, match=message):
        compiled(torch.sin, options=options)(torch.ones(2))


def test_a_mode_is_accepted(programs):
    assert_close(compiled(lambda x: x + 1, mode="reduce-overhead")(torch.ones(2)), torch.full((2,), 2.0))
    assert len(programs) == 1


@pytest.mark.parametrize("length", [0, 3, 1 << 16])
def test_results_are_ordinary_tensors(length):
    fast, x = compiled(lambda x: x + 1), torch.zeros(length)
    view, storage, shared = fast(x)[:], fast(x + 1).untyped_storage(), fast(x + 2).share_memory_()
    grown = fast(x + 3).resize_(length + 5)
    for _ in range(3):
        assert_close(fast(x - 1), x)
    assert_close((view, torch.empty(0).set_(storage), shared, grown[:length]), (x + 1, x + 2, x + 3, x + 4))


def test_a_large_result_that_was_dropped_is_used_again():
    fast, x = compiled(lambda x: x + 1), torch.zeros(1 << 16)
    storage = weakref.ref(fast(x).untyped_storage())
    assert fast(x).untyped_storage() is storage()


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_graph_that_fails_to_compile_runs_in_pytorch(monkeypatch, needs_grad):
    monkeypatch.setattr(devir, "compile", lambda *args, **options: {}["oops"])
    x = torch.randn(3, requires_grad=needs_grad)
    with pytest.raises(UserWarning, match=r"devir runs the graph at .*test_torch_compile.py:\d+.* KeyError"):
        compiled(lambda x: x.cos())(x)
    with pytest.warns(UserWarning, match="oops"):
        result = compiled(lambda x: x.sin())(x)
        assert_close(result, x.sin())
        if needs_grad:
            assert_close(torch.autograd.grad(result.sum(), x)[0], x.cos())


def test_float_arithmetic_on_sizes():
    warnings.filterwarnings("ignore", "devir runs")

    def model(x):
        side = int(x.shape[0] ** 0.5)
        return x.view(side, side).sum(0), x[: int(x.shape[0] * 0.7)] / math.log(x.shape[0])

    fast = compiled(model)
    for length in (16, 25, 36):
        x = torch.randn(length)
        assert_close(fast(x), model(x))


def test_inputs_that_begin_to_overlap_run_in_pytorch():
    def model(a, b):
        return a.add_(1) * b

    fast, ours, theirs = compiled(model), torch.arange(4.0), torch.arange(4.0)
    fast(torch.ones(3), torch.ones(3))
    with pytest.warns(UserWarning, match="overlap"):
        got = fast(ours[:3], ours[1:])
    assert_close((got, ours), (model(theirs[:3], theirs[1:]), theirs))


def test_inputs_that_overlap_unknown_to_pytorch_run_there():
    def model(a, b):
        return a.add_(1) * b

    ours, theirs = torch.arange(4.0), torch.arange(4.0)
    with pytest.warns(UserWarning, match="overlap"):
        got = compiled(model)(ours, torch.from_numpy(ours.numpy()))
    assert_close((got, ours), (model(theirs, theirs), theirs))


@pytest.mark.parametrize("idle", [nn.Dropout().eval(), nn.Dropout(0.0), nn.Dropout1d().eval()], ids=repr)
def test_an_idle_dropout_is_its_input_with_gradients_too(programs, idle):
    def model(x):
        y = x * 2
        return idle(y).relu_() + y

    x = torch.randn(3, 4, requires_grad=True)
    assert_close(compiled(model)(x), model(x))
    assert programs


@pytest.mark.parametrize(
    "view", [lambda y: y.expand(2, 6)[1], lambda y: y.unfold(0, 2, 1)[1:3, 0], lambda y: y.unfold(0, 2, 3)]
)
def test_writes_through_overlapping_views_with_gradients(programs, view):
    def reads(x, weight):
        return view((x * 2).add_(1)) * weight

    def writes(x, weight):
        view(y := x * 2).zero_()
        return y * weight

    inputs = torch.randn(6), torch.ones(1, requires_grad=True)
    assert_close(compiled(reads)(*inputs), reads(*inputs))
    with pytest.warns(UserWarning, match="may overlap"):
        assert_close(compiled(writes)(*inputs), writes(*inputs))
    assert len(programs) == 1


def assign_data(model, x):
    model.bias.data = model.bias.data + x
    return model(x)


def write_to_data(model, x):
    model.weight.data.clamp_(-0.1, 0.1)
    return model(x) / model.weight.data.abs().max()


@pytest.mark.parametrize("step", [assign_data, write_to_data])
@torch.no_grad()
def test_data_within_a_graph(step):
    warnings.filterwarnings("ignore", "devir runs the graph .* other memory")
    ours, x = nn.Linear(3, 3), torch.randn(3)
    theirs, fast = copy.deepcopy(ours), compiled(step)
    for _ in range(3):
        assert_close((fast(ours, x), ours.state_dict()), (step(theirs, x), theirs.state_dict()))


class Rebinding(nn.Linear):
    def forward(self, x):
        self.old += x
        self.old = self.bias.data
        self.bias.data = self.old * 2
        return self.old + self.bias


def rebinding():
    model = Rebinding(8, 8)
    model.old = torch.zeros(8)
    return model


@torch.no_grad()
def test_what_was_a_tensors_data_stays_apart_from_its_new_data():
    ours, x = rebinding(), torch.randn(8)
    theirs, fast = copy.deepcopy(ours), compiled(ours)
    with pytest.warns(UserWarning, match="other memory"):
        assert_close([fast(x) for _ in range(3)], [theirs(x) for _ in range(3)])


@pytest.mark.parametrize("fullgraph", [False, True])
@torch.no_grad()
def test_assigning_to_data_leaves_other_models_compiled(programs, fullgraph):
    x = torch.randn(8)
    with pytest.warns(UserWarning, match="other memory"):
        compiled(nn.Sequential(rebinding()), fullgraph=fullgraph)(x)
    model = mlp()
    assert_close(compiled(model)(x), model(x))
    assert len(programs) == 1


def test_gradients_and_running_statistics():
    ours = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Tanh())
    theirs, fast = copy.deepcopy(ours), compiled(ours)
    for rows in (4, 4, 6):
        x = torch.randn(rows, 8)
        for model, call in ((ours, fast), (theirs, theirs)):
            model.zero_grad()
            call(x).sum(1).square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
        gradients = ([each.grad for each in model.parameters()] for model in (ours, theirs))
        assert_close(*gradients, atol=1e-4, rtol=1e-4)
        assert_close(ours.state_dict(), theirs.state_dict())


def test_attention_under_autocast():
    def model(x, weight):
        with torch.autocast("cpu"):
            y = x @ weight
            return nn.functional.scaled_dot_product_attention(
                y, y[:, :2], y[:, 2:], is_causal=True, enable_gqa=True
            )

    inputs = torch.randn(1, 4, 5, 8), torch.eye(8)
    assert_close(compiled(model)(*inputs), model(*inputs), atol=1e-2, rtol=1.6e-2)


@torch.library.custom_op("devir_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_op_that_devir_lacks_runs_in_pytorch_with_one_warning(programs, dynamic):
    def model(x):
        y = halve(halve(x.sin().t()) + 1).t().view(-1)
        return torch.fft.fft(y + torch.rand_like(y)).abs().sum() * x.shape[0]

    x, results = torch.randn(3, 4), []
    with pytest.warns(UserWarning, match="devir runs") as caught:
        for call in (compiled(model, dynamic=dynamic), model):
            torch.manual_seed(1)
            results.append(call(x))
    assert_close(*results)
    names = [str(each.message).split()[2] for each in caught if "devir runs" in str(each.message)]
    assert sorted(names) == ["aten.abs", "aten.fft_fft", "aten.rand_like", "devir_test.halve"]
    assert len(programs) == 4


def test_sizes_that_depend_on_data_run_in_pytorch():
    def model(x):
        return (x[x.cos() > 0] * 2).sum() + x

    x = torch.randn(9)
    with pytest.warns(UserWarning, match="depends on data"):
        assert_close(compiled(model, fullgraph=True)(x), model(x))
