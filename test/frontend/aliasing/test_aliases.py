"""Each way to write and each way to share memory, traced by devir and read from a file."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import devir

from support.eager import imported

X, Y = torch.arange(24.0).reshape(2, 3, 4), torch.arange(24.0).reshape(2, 3, 4).flip(0) + 0.5


class Statements(nn.Module):
    def __init__(self, text):
        super().__init__()
        self.text = text

    def forward(self, x, y):
        scope = {"torch": torch, "F": F, "x": x * 1, "y": y * 1, "z": None}
        exec(self.text, scope)
        return [scope[name] for name in "xyz"]


def from_file(model, *args):
    stream = io.BytesIO()
    torch.export.save(torch.export.export(model, args), stream)
    return torch.export.load(stream)


@pytest.mark.parametrize(
    "text",
    [
        "F.dropout(x, 0.5, False).relu_().neg_(); F.dropout1d(y, 0.0).zero_()",
        "F.alpha_dropout(x).add_(1); z = F.dropout(y, 0.5, False, inplace=True).mul_(2)",
        "x.to(torch.float32).type_as(y).contiguous().flatten().add_(1); y.double().add_(1)",
        "torch.broadcast_tensors(x, y[0])[1][0].add_(1); torch.atleast_2d(x, y)[0].mul_(2)",
        "torch.einsum('abc->cab', x)[0].zero_()",
        "torch.meshgrid(y[0, 0], y[1, 1], indexing='xy')[1][0].fill_(3)",
        "z = x[0, 0].expand(5, 4); z[1] = 5.0; y[0, :1].expand(2, 4).zero_()",
        "z = x.unfold(2, 3, 1); z[:, :, 1].neg_(); y.unfold(1, 2, 2).add_(100)",
        "torch.add(y, 1, out=x[:]); z = torch.empty(0); torch.cat([x, y], out=z)",
        "z = torch.zeros(2, 3).long(); torch.max(y, 2, out=(x[..., 0], z)); torch.arange(4, out=y[0, 0])",
        "z = x.bfloat16(); z += y / 3; x.lt_(y)",
        "torch._foreach_sub_([x, y], [y, x]); z = torch._foreach_addcmul([x], [y], [y], 2.0)",
        "torch._foreach_maximum_([x, y], [3.0, 9.0]); z = torch._foreach_norm([x, y])",
        "x.view(torch.int32)[0].add_(1 << 23); z = x.view(torch.uint8); x[1].neg_()",
        "y.view(torch.int16)[..., ::2] = 7",
        "z = x.view(torch.int64), y.view(torch.bfloat16)",
        "z = (x > 3).view(torch.int32), (y > 3).byte().view(torch.bool)",
        "x[y[..., 0] > 10] = y[0] * 2; y[:, x[0] < 0] = y[:, 0, :1]",
        "x[:, y[0, :, 0] > 13, :] = y[:, :2]; y[x[:, 0, 0] > -1, torch.tensor([2, 0])] = 7.0",
        "z = F.instance_norm(x, y[0, :, 0], y[1, :, 0])",
        "z = F.batch_norm(x, y[0, :, 1], y[1, :, 1], training=True)",
        "z = x[:].resize_(2, 5); z.add_(1)",
    ],
)
def test_eagers_answer(text):
    model = Statements(text)
    for program in (model, from_file(model, X, Y)):
        torch.testing.assert_close(imported(program, X, Y)(X, Y), model(X, Y))


@pytest.mark.parametrize(
    ("text", "device"),
    [
        ("z = x.cpu(); z = (z.clone() if z is x else z).add_(1)", None),
        ("z = x.to('cpu'); z.scale = 2; x *= getattr(x, 'scale', 1)", None),
        *(("z = x.cpu(); x.data = y * 2", device) for device in (None, "cpu")),
        ("z = x.to('cpu').cpu(); z.transpose_(0, 1); x.unsqueeze_(0)", "cpu"),
    ],
)
def test_a_move_to_a_tensors_own_device_gives_that_tensor(text, device):
    program = devir.compile(Statements(text), (X, Y), device=device)
    torch.testing.assert_close(program(X, Y), Statements(text)(X, Y))


@pytest.mark.parametrize("index", ["[..., ::2]", "[:, -1]", "[..., 0]", "[1, 1:, 1:3]"])
def test_slice_writes_with_a_dynamic_size(index):
    def model(x):
        eval(f"x{index}").neg_()

    program = devir.compile(model, (X,), dynamic_shapes=({1: Dim.AUTO},))
    ours = torch.randn(2, 7, 4)
    theirs = copy.deepcopy(ours)
    torch.testing.assert_close((program(ours), ours), (model(theirs), theirs))


def test_a_write_to_overlapping_elements_is_refused():
    with pytest.raises(devir.Error, match="elements overlap"):
        imported(Statements("x.unfold(2, 3, 1).add_(1)"), X, Y)


@pytest.mark.parametrize("low", [4, 20])
def test_a_mask_must_choose_as_many_rows_as_are_assigned(low):
    run = imported(Statements("x[y[..., 0] > 10] = y[0]"), X, Y)
    with pytest.raises(devir.Error, match="another number of elements"):
        run(X, Y + 10 - low)


def test_autocast_keeps_writes_and_casts_inside_composite_ops():
    model = Statements(
        "with torch.autocast('cpu'): z = torch.einsum('abc,adc->abd', x, y), F.linear(x, y[0]).relu_()"
    )
    for program in (model, from_file(model, X, Y)):
        torch.testing.assert_close(imported(program, X, Y)(X, Y), model(X, Y))
