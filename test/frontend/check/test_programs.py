"""What training and inference scripts do, on pretend GPUs."""

import concurrent.futures
import io
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import devir

from support.marked_lines import checked


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 2))


def step(model, optimizer, device="cuda"):
    optimizer.zero_grad()
    model(torch.ones(3, 4, device=device)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@checked()
def test_gradients_are_where_their_tensors_are():
    leaf, seen = torch.ones(2, requires_grad=True), []
    moved = leaf.cuda()
    moved.register_hook(lambda gradient: seen.append(gradient.device.type))
    weight = torch.ones(2, device=1, requires_grad=True)
    (moved.to(1) + weight).sum().backward()
    assert leaf.grad.is_cpu and weight.grad.device.index == 1 and seen == ["cuda"]
    assert [each.is_cuda for each in torch.autograd.grad((leaf.to(1) + weight).sum(), [leaf, weight])] == [
        0,
        1,
    ]
    (weight * 2).backward(torch.ones(2))  # error
    weight.grad = torch.ones(2)  # error


@checked()
def test_custom_functions():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, is_lost):
            ctx.is_lost = is_lost
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, used, unused):
            if ctx.is_lost:
                return torch.ones(2), None
            return (used + unused) * torch.ones(2), None  # error

    x = torch.ones(2, device="cuda", requires_grad=True)
    Scale.apply(x, False)[0].sum().backward()
    Scale.apply(x, True)[0].sum().backward()  # error


@pytest.mark.parametrize("is_reentrant", [False, True])
@checked()
def test_checkpointing_and_hooks(is_reentrant):
    model, x = network().cuda(), torch.ones(3, 4, device="cuda", requires_grad=True)
    model[0].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] + outputs[0][:, :4] * x,))
    with torch.autocast("cuda"):
        y = checkpoint(lambda x: model(x + torch.ones(4, device=x.device)), x, use_reentrant=is_reentrant)
    y.sum().backward()
    assert x.grad.is_cuda


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}, {"capturable": True}])
@checked()
def test_optimizers(options):
    model = network().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for location in ("cpu", "cuda", None):
        step(model, optimizer)
        optimizer.step()
        optimizer.load_state_dict(reloaded(optimizer.state_dict(), map_location=location))
    state = optimizer.state_dict()
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    state["param_groups"][0]["capturable"] = False  # With it, PyTorch raises an error of its own.
    optimizer.load_state_dict(state)
    step(model.cuda(), optimizer)
    optimizer.step()  # error


@checked()
def test_an_optimizer_over_several_devices():
    layers = nn.ModuleList(nn.Linear(2, 2).to(device) for device in ("cuda:0", "cpu", "cuda:1"))
    optimizer, x = torch.optim.Adam(layers.parameters(), foreach=True), torch.ones(2)
    for layer in layers:
        x = layer(x.to(layer.weight.device))
    x.sum().backward()
    nn.utils.clip_grad_norm_(layers.parameters(), 1)
    optimizer.step()


@checked()
def test_autocast():
    model, x = network().cuda(), torch.ones(3, 4, device="cuda")
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(init_scale=8)
    with torch.autocast("cuda"):
        y = model(x.half())
        loss = F.cross_entropy(y, x[:, 0].long())
        assert (y.dtype, loss.dtype, network()(x.cpu()).dtype) == (
            torch.float16,
            torch.float32,
            torch.float32,
        )
        F.binary_cross_entropy(y.sigmoid(), x[:, :2])  # error
    before = model[3].bias.clone()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 8 and not torch.equal(before, model[3].bias)


@checked()
def test_kernels_that_only_a_gpu_has():
    x = torch.ones(1, 2, 2, 2, device="cuda")
    assert torch.histc(x.int(), 2, 0, 1).tolist() == [0, 8]
    assert F.avg_pool3d(x.half(), 2).dtype == F.linear(x.half(), x[0, 0].half()).dtype == torch.float16
    assert torch.mm(x[0, 0].half(), x[0, 0].half(), out_dtype=torch.float32).dtype == torch.float32
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(F.scaled_dot_product_attention(x, x, x), x)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        x.requires_grad_().square().sum().backward()
    assert x.grad.is_cuda


@checked()
def test_checkpoints():
    state = {"gpu": torch.ones(2, device=1), "cpu": torch.ones(2)}
    for location, expected in [
        (None, "cuda:1 cpu"),
        ("cpu", "cpu cpu"),
        (torch.device("cuda"), "cuda:0 cuda:0"),
        ({"cuda:1": "cuda:0"}, "cuda:0 cpu"),
        (lambda storage, _: storage, "cpu cpu"),
        (lambda storage, _: storage.cuda(1), "cuda:1 cuda:1"),
    ]:
        assert (
            " ".join(str(each.device) for each in reloaded(state, map_location=location).values()) == expected
        )
    model = network().cuda()
    model.load_state_dict(reloaded(network().state_dict()))
    assert reloaded(model, weights_only=False)[0].weight.is_cuda


@pytest.mark.parametrize("workers", [0, 1])
@checked()
def test_data_loaders(workers):
    data = TensorDataset(torch.ones(4, 2))
    for (x,) in DataLoader(data, 2, shuffle=True, pin_memory=True, num_workers=workers):
        assert x.is_pinned() and x.is_cpu and x.cuda(non_blocking=True).is_cuda


@checked()
def test_cuda_in_a_worker():
    gpu = torch.ones(2, device="cuda")

    def collate(items):
        return torch.stack(items).cuda()  # error

    for x in DataLoader(torch.ones(2, 2), collate_fn=collate, num_workers=1):
        x + gpu


@checked()
def test_streams_and_events():
    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.Event("cuda")
    start.record()
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream and isinstance(stream, torch.cuda.Stream)
        torch.ones(1).pin_memory().cuda().record_stream(stream)
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    torch.cuda.synchronize()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and start.elapsed_time(end) > 0


@checked()
def test_threads():
    def work(device):
        torch.cuda.set_device(device)
        return torch.ones(2).cuda() + torch.ones(2)  # error

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(work, 1).result().device.index == 1
    assert torch.cuda.current_device() == 0


@checked()
def test_data_parallel():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale  # error

    model = Scaled(2, 2).cuda()
    model.scale = torch.ones(2).cuda()
    y = nn.DataParallel(model)(torch.ones(4, 2))
    y.sum().backward()
    assert y.device == model.weight.grad.device and model.bias.grad.tolist() == [4, 4]


def shifted(x, y):
    return x + y + torch.ones(2, device=x.device)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@checked()
def test_torchscript():
    script, gpu = torch.jit.script(shifted), torch.ones(2).cuda()
    assert script(gpu, gpu).is_cuda
    script(gpu, gpu.cpu())  # error
    assert torch.jit.script(network().cuda())(torch.ones(4).cuda()).is_cuda


def test_export_runs_unchecked_and_says_so():
    with devir.checking() as report:
        assert "aten.linear" in str(torch.export.export(nn.Linear(4, 2).cuda(), (torch.ones(3, 4).cuda(),)))
    assert not report.errors
    assert [each.kind for each in report.warnings] == ["not-imitated"]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscripts_tracer_runs_unchecked_and_says_so():
    with devir.checking() as report:
        model, x, file = nn.Linear(4, 2).cuda(), torch.ones(3, 4).cuda(), io.BytesIO()
        torch.jit.save(torch.jit.trace(model, x), file)
        file.seek(0)
        assert torch.jit.load(file, map_location="cuda:1")(x.cuda(1)).device == torch.device("cuda:1")
    assert not report.errors
    assert [each.kind for each in report.warnings] == ["not-imitated"]


def test_a_data_set_on_a_gpu_is_one_error_in_a_worker():
    with devir.checking() as report:
        loader = DataLoader(TensorDataset(torch.ones(4, 2).cuda()), batch_size=2, num_workers=1)
        assert sum(batch.sum().item() for (batch,) in loader) == 8
    assert ["forked process" in each.message for each in report.errors] == [True]


@checked("wait", "round-trip", "upload")
def test_hidden_costs():
    gpu, constant = torch.rand(4, device="cuda"), torch.ones(4)
    network().cuda()
    for index in range(3):
        gpu.sum().item()  # wait
        bool(gpu[0] > 0)  # wait
        gpu.nonzero()  # wait
        gpu[gpu > 0]  # wait
        gpu[: gpu.argmax()]  # wait
        f"{gpu} {gpu[0]:.2f}"  # wait
        host = gpu.cpu() * 2  # wait
        host.cuda()  # round-trip
        torch.from_numpy(np.sort(host.numpy())).cuda()  # round-trip
        constant.cuda()  # upload
        torch.tensor([1, 2], device="cuda")  # upload
        (constant * (index // 2)).cuda(), constant.sum().item(), torch.ones(4, device="cuda")
        gpu[gpu > 2] = 0
        gpu[gpu.long()], F.one_hot(gpu.long(), 2)


def test_costs_are_counted():
    with devir.checking() as report:
        for _ in range(3):
            gpu = torch.ones(5).cuda()
            gpu.cpu()
    assert [(each.kind, each.count, each.bytes) for each in report.warnings] == [
        ("wait", 3, 60),
        ("upload", 3, 60),
    ]
    assert report.warnings[0].message == "Tensor.cpu waits for the GPU (3 times, 60 bytes)"


@checked("not-imitated")
def test_what_is_not_imitated_is_named():
    model = torch.compile(network().cuda(), mode="max-autotune")  # not-imitated
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # not-imitated
        assert model(torch.ones(4).cuda()).is_cuda
    graph.replay()  # not-imitated
    assert torch.cuda.max_memory_allocated() > 0  # not-imitated
    with pytest.raises(devir.Error, match=r"torch\.cuda\.cudart needs a real GPU"):
        torch.cuda.cudart()  # not-imitated


def test_everything_is_restored():
    owners = [torch, torch._C, torch.cuda, torch.cuda.memory, torch.accelerator, threading.Thread]
    owners += [
        torch.autograd.Variable,
        torch.autograd.Function.__base__,
        torch.UntypedStorage,
        torch.ScriptFunction,
    ]
    checking = devir.checking
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), checking():
        is_available, gpu = torch.cuda.is_available, torch.ones(1).cuda()
        torch.set_default_device("cuda")
        raise KeyError
    assert [dict(vars(owner)) for owner in owners] == before
    assert gpu.is_cpu and torch.ones(1).is_cpu and is_available() == torch.cuda.is_available()


def test_a_check_inside_another():
    with devir.checking(count=1) as outer:
        gpu = torch.ones(2).cuda()
        with devir.checking(count=3) as inner:
            gpu + gpu.to(2)
        assert torch.cuda.device_count() == 1
    assert (len(outer.errors), len(inner.errors)) == (0, 1)
