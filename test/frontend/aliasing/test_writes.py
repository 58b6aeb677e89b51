"""Writes to inputs and buffers, against eager PyTorch."""

import contextlib
import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import devir
from devir.runtime import plan


@pytest.fixture(params=[None, "cuda"])
def device(request):
    with devir.emulate_cuda(count=2) if request.param else contextlib.nullcontext():
        yield request.param


class Stateful(nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *args):
        return self.step(self, *args)


def ramp(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def agree(model, calls, **options):
    """Each call's results and arguments end up as in eager."""
    program = devir.compile(model, calls[0], **options)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with torch.no_grad():
            torch.testing.assert_close((program(*ours), ours), (model(*theirs), theirs))
    return program


def through_views(x, y):
    row, before = x[1], x.clone()
    x.t()[::2].mul_(2)
    row[1:3] = y[0, :2]
    first, second = x.chunk(2, dim=1)
    second.add_(first)
    x.diagonal().fill_(7)
    x.view(3, 2, 2)[1:, :, 1] -= 1
    return row * 1, before


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def shift(x, y):
    x[1:] = x[:-1].clone()
    x[0] = y[2]


def in_a_temporary(x, y):
    z = x + y
    column = z[:, 1]
    z[1:].t().unsqueeze(0)[0, ::3] = 5
    column.neg_()
    z.diagonal(1).zero_()
    return z, column + 1


def with_out(x, y):
    torch.add(y, 1, out=x)
    return y * 2


@pytest.mark.parametrize("model", [through_views, swap, shift, in_a_temporary, with_out, torch.Tensor.add_])
def test_writes_to_inputs(model, device):
    strided = ramp(4, 6).t()[::2], -ramp(3, 8)[:, 1::2]
    agree(model, [(ramp(3, 4), ramp(3, 4) + 20), strided], device=device)


def test_inputs_of_every_kind_and_stride_are_written():
    program = devir.compile(lambda x: x[0].add_(100).sum(), (torch.zeros(2, 3),))
    for make in (np.array, torch.tensor, devir.tensor):
        whole = make(ramp(4, 6).numpy())
        program(whole[1:3, ::2])
        expected = ramp(4, 6)
        expected[1, ::2] += 100
        np.testing.assert_array_equal(np.asarray(whole), expected)


def test_a_strided_input_on_a_gpu_is_written():
    with devir.emulate_cuda():
        whole = devir.tensor(ramp(4, 6), "cuda:0")
        view = whole[::-2, 1::2]
        devir.compile(lambda x: x.neg_().sum(), (view,))(view)
        expected = ramp(4, 6)
        expected[1::2, 1::2] *= -1
        np.testing.assert_array_equal(whole.numpy(), expected)


def test_overlap_with_a_written_input_is_refused():
    program = devir.compile(lambda x, y, z: x.add_(y) * z, tuple(torch.zeros(3, 4)))
    whole, other = ramp(8), torch.ones(4)
    for args in [
        (other, other, whole[:4]),
        (whole[:4], other, whole[3:7]),
        (whole[:4], whole.numpy()[2:6], other),
        (whole[:1].expand(4), other, other),
    ]:
        with pytest.raises(devir.Error, match="overlap"):
            program(*args)
    assert whole.tolist() == list(range(8))
    assert program(whole[::2], whole[1::2], whole[1::2]).tolist() == [1, 15, 45, 91]
    with pytest.raises(devir.Error, match="read-only"):
        program(np.frombuffer(bytes(16), np.float32), other, other)


def test_autograd_notices_a_write():
    x, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (x * weight).sum()
    devir.compile(torch.neg_, (x,))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_results_share_no_memory(device):
    def step(self, x):
        self.total[1:] = x[1:]
        return x, x.mul_(2), x[1:], self.total, self.total.view(2, 2)

    x = ramp(4)
    program = agree(Stateful(step, total=torch.ones(4)), [(x,)] * 2, device=device)
    tensors = [tensor.numpy() for tensor in (x, *program(x), *program(x))]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(tensors) for b in tensors[:at])


def by_index_copy(self, k, at):
    return self.cache.index_copy_(2, at, k.expand(2, 3, -1, 64))


def by_index_put(self, k, at):
    self.cache[:, :, at] = k
    return self.cache


def by_one_position(self, k, at):
    self.cache[:, :, at[0]] = k[0]
    return self.cache


def by_slice(self, k, at):
    self.cache[:, 1:, 5 : 5 + k.shape[0]] = k
    return self.cache


def by_layer(self, k, at):
    for layer in range(2):
        self.cache[layer].index_copy_(1, at, k.expand(3, -1, 64) + self.cache[0].sum())
    return self.cache


def by_reshape(self, k, at):
    self.cache.view(6, 512, 64)[2:].index_add_(1, at, k.expand(4, -1, 64))
    return self.cache


def by_indices_apart(self, k, at):
    self.cache[at % 2, :, at] = k[:, None]
    return self.cache


def after_reading(self, k, at):
    old = self.cache[0, 0, at]
    self.cache[0, 0].t()[:, at] = k.t()
    return self.cache + old.sum()


@pytest.mark.parametrize(
    "update",
    [
        by_index_copy,
        by_index_put,
        by_one_position,
        by_slice,
        by_layer,
        by_reshape,
        by_indices_apart,
        after_reading,
    ],
)
def test_a_cache_is_updated_in_place(update, device):
    model = Stateful(lambda *args: update(*args)[:, :, :12].sum(-1), cache=torch.zeros(2, 3, 512, 64))
    calls = [(ramp(len(at), 64), torch.tensor(at)) for at in ([0, 1, 2], [3], [9, 2])]
    tokens = {0: Dim("tokens", min=1, max=8)}
    program = agree(model, calls, dynamic_shapes=((tokens, tokens),), device=device)
    profile, nbytes = program.profile(*calls[0]), model.cache.nbytes
    assert nbytes <= profile.peak_bytes["cuda:0" if device else "cpu"] < 1.4 * nbytes
    assert profile.bytes_copied < 2000 and "kernels" in str(program.explain())


def test_an_old_value_that_is_needed_with_the_new_is_kept(device):
    def step(self, x):
        old = self.cache.clone()
        self.cache[0] = x
        self.other[0] = self.other[1]
        return old * self.cache + self.other

    agree(
        Stateful(step, cache=ramp(3, 4), other=ramp(3, 4)), [(ramp(4) + n,) for n in range(3)], device=device
    )


def test_assigning_to_a_buffer(device):
    def step(self, x):
        old = self.a
        self.a, self.b = self.b + x, self.a
        self.count += 1
        return old, self.count * 1

    model = Stateful(step, a=ramp(2), b=ramp(2) * 3, count=torch.tensor(0))
    agree(model, [(torch.ones(2),)] * 3, device=device)


def test_batch_norm_in_training_keeps_its_statistics():
    def step(self, x):
        return self.norm(x), self.norm.running_var * self.norm.num_batches_tracked

    model = Stateful(step)
    model.norm = nn.BatchNorm1d(3)
    agree(model, [(ramp(4, 3) * n,) for n in (1, 2, 3)])


def test_what_state_cannot_be_is_refused():
    def grow(self, x):
        self.past = torch.cat([self.past, x])

    with pytest.raises(devir.Error, match="another shape or dtype to 'past'"):
        devir.compile(Stateful(grow, past=ramp(2)), (ramp(2),))
    whole = ramp(4)
    with pytest.raises(devir.Error, match="'a' and 'b' overlap"):
        devir.compile(Stateful(lambda self: self.a.add_(1) + self.b, a=whole[:3], b=whole[1:]))
    agree(Stateful(lambda self: self.a.add_(1) + self.b, a=whole[:2], b=whole[2:]), [()] * 2)
    agree(Stateful(lambda self: self.a.add_(1) + self.b, a=whole, b=whole), [()] * 2)
    with pytest.raises(devir.Error, match="shape or strides of an input"):
        devir.compile(lambda x: x.t_(), (ramp(2, 3),))


def log(self, at):
    self.count += 1
    self.seen[at] = self.count
    return self.seen + self.table[at].sum()


def logger():
    return Stateful(
        log, count=torch.tensor(10), seen=torch.zeros(4, dtype=torch.int64), table=torch.zeros(3).long()
    )


AT = torch.tensor([0, 1])


def test_a_call_that_fails_changes_nothing(device):
    program = devir.compile(logger(), (AT,), device=device)
    for bad in ([2, 4], [2, 3]):  # beyond `seen`, and beyond only `table`
        with pytest.raises(devir.Error, match="out of range"):
            program(torch.tensor(bad))
    assert program(AT).tolist() == [11, 11, 0, 0]


def test_profile_changes_nothing(device):
    program = devir.compile(
        Stateful(lambda self, x: x.add_(self.n.add_(1)), n=ramp(1)), (ramp(1),), device=device
    )
    x = torch.zeros(1)
    for expected in (1, 3):
        assert program.profile(x).launches
        assert program(x).item() == x.item() == expected


def test_state_is_saved_and_reset(device, tmp_path):
    model = logger()
    program = devir.compile(model, (AT,), device=device)
    program(AT + 1)
    program.save(tmp_path / "log.devir")
    devir.load(tmp_path / "log.devir").save(tmp_path / "again.devir")
    for each in (devir.load(tmp_path / "again.devir"), pickle.loads(pickle.dumps(program)), program):
        assert each(AT).tolist() == [12, 12, 11, 0]
        each.reset()
        assert each(AT).tolist() == [11, 11, 0, 0]
    assert model.count == 10


def test_state_lives_where_it_is_used_and_follows_the_emulator():
    program = devir.compile(nn.Sequential(logger()), (AT,), device_map={"0": "cuda:1"})
    assert {str(each.device) for each in program.plan.bindings if isinstance(each, plan.State)} == {"cuda:1"}
    for expected in (11, 12):
        with devir.emulate_cuda(count=2):
            assert program(AT)[0] == expected


def test_calls_take_turns():
    program = devir.compile(Stateful(lambda self: self.n.add_(1).min(), n=torch.zeros(1 << 16)))
    seen = []
    threads = [
        threading.Thread(target=lambda: seen.extend(program().item() for _ in range(50))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(1, 201))


def test_an_exported_program_from_a_file_keeps_state():
    stream = io.BytesIO()
    torch.export.save(torch.export.export(logger(), (AT,)), stream)
    program = devir.compile(torch.export.load(stream))
    assert [program(AT)[0] for _ in range(2)] == [11, 12]


def test_state_in_ir():
    program = devir.compile("""
        !t = tensor<2xf32>
        func.func @main(%x: !t, %sum: !t {devir.state}) -> (!t {devir.writes = 1}, !t) {
          %new = "devir.add"(%sum, %x) : (!t, !t) -> !t
          return %new, %sum : !t, !t
        }""")
    assert [program(np.ones(2, np.float32))[0] for _ in range(3)] == [0, 1, 2]


def writes_to_a_reshape(x):
    x.reshape(-1).add_(1)
    return x + 0


def writes_behind_contiguous(x):
    y = x * 2
    kept = y.contiguous()
    y.add_(1)
    return kept + 0


def writes_to_a_slice_of_a_flattened(x):
    y = x.clone()
    y.flatten()[:2] = 0
    return y


@pytest.mark.parametrize(
    "model", [writes_to_a_reshape, writes_behind_contiguous, writes_to_a_slice_of_a_flattened]
)
def test_strides_that_decide_between_view_and_copy_must_be_the_examples(model):
    dense, turned = ramp(3, 4), ramp(4, 3).T
    for example, other in ((dense, turned), (turned, dense)):
        program = pickle.loads(pickle.dumps(agree(model, [(example,)])))
        with pytest.raises(devir.Error, match=r"'x' is not laid out .*test_writes.py:\d+ gives"):
            program(other.clone())


def test_any_strides_pass_where_view_and_copy_give_the_same():
    def model(x):
        x.reshape(3, 2, 2).add_(1)
        fresh = x.new_zeros(3, 4)
        fresh.reshape(-1)[1] = 5
        return (x * 2).flatten().relu_(), fresh

    agree(model, [(ramp(3, 4),), (ramp(4, 3).T,)])


@pytest.mark.parametrize(
    ("copy_of", "example", "other"),
    [
        (lambda x: x.T.contiguous(), ramp(3, 4), ramp(1, 4)),
        (lambda x: x[:, ::2].reshape(-1), ramp(3, 9)[:, :5], ramp(3, 6)[:, :5]),
        (
            lambda x: x.to(memory_format=torch.channels_last),
            ramp(2, 3, 2, 2),
            ramp(2, 2, 2, 3).permute(0, 3, 1, 2),
        ),
    ],
)
def test_a_copy_that_would_become_a_view_is_refused(copy_of, example, other):
    program = devir.compile(
        lambda x: copy_of(x).add_(1).sum() + x, (example,), dynamic_shapes=({0: Dim.AUTO},)
    )
    program(example)
    with pytest.raises(devir.Error, match="not laid out as its example"):
        program(other)


def test_as_strided_refuses_a_layout_in_which_it_would_read_other_elements():
    program = devir.compile(lambda x: (x * 2).as_strided((2, 2), (1, 2)), (ramp(3, 4),))
    with pytest.raises(devir.Error, match=r"not laid out as its example.* as_strided at"):
        program(ramp(4, 3).T)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.contiguous().as_strided((2, 2), (1, 2)) * 2,
        lambda x: x.as_strided((2, 2), (x.stride(1), 2 * x.stride(0))) * 2,
    ],
)
def test_as_strided_that_allows_for_the_layout_takes_any(model):
    program = devir.compile(model, (ramp(3, 4),))
    assert torch.equal(program(ramp(4, 3).T), model(ramp(4, 3).T))


def test_contiguous_gives_a_dense_tensor_itself():
    def model(x):
        y = x.contiguous()
        return (y.clone() if y is x else y).add_(1)

    agree(model, [(ramp(3, 4),)])


@pytest.mark.parametrize(
    ("view", "shapes"),
    [
        (lambda x: x, [(5, 3), (9, 3)]),
        (lambda x: x[1:].T, [(5, 3), (9, 3)]),
        (lambda x: x.permute(2, 0, 1), [(3, 3, 3)]),
    ],
)
def test_an_exported_program_fills_the_diagonal_of_any_view(view, shapes):
    model = Stateful(lambda _, x: view(x).fill_diagonal_(-1) * 2)
    sizes = {"args": ({0: Dim.AUTO, 1: Dim.AUTO},)}
    program = devir.compile(torch.export.export(model, (ramp(*shapes[0]),), dynamic_shapes=sizes))
    for shape in shapes:
        ours, theirs = ramp(*shape), ramp(*shape)
        torch.testing.assert_close((program(ours), ours), (model(theirs), theirs))


def test_a_definition_that_reads_dynamic_strides_is_refused():
    def model(x):
        return (x * 2).T.fill_diagonal_(-1, wrap=True)

    with pytest.raises(devir.Error, match="stride"):
        devir.compile(model, (ramp(7, 3),), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
