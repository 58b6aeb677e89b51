"""What PyTorch refuses is reported on its line, and what it allows is not."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from support.marked_lines import checked

CUDA0, CUDA1, CPU = torch.device("cuda:0"), torch.device("cuda:1"), torch.device("cpu")


def pair(*shape):
    return torch.rand(shape, device="cuda"), torch.rand(shape)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@checked()
def test_mixed_operands(mode):
    with mode():
        gpu, cpu = pair(3, 3)
        gpu + cpu  # error
        cpu @ gpu  # error
        torch.cat([gpu, cpu])  # error
        torch.cat([torch.Tensor(), gpu])  # error
        torch.stack([gpu, gpu, cpu])  # error
        torch.where(cpu > 0, gpu, 0)  # error
        gpu.masked_fill(cpu > 0, 0)  # error
        gpu.gather(0, cpu.long())  # error
        gpu.index_select(0, torch.tensor([0]))  # error
        torch.einsum("ij,jk", gpu, cpu)  # error
        F.linear(gpu, gpu, cpu[0])  # error
        F.embedding(torch.tensor([0]), gpu)  # error
        F.cross_entropy(gpu, torch.tensor([0, 1, 2]))  # error
        F.cross_entropy(gpu, gpu.argmax(1), weight=cpu[0])  # error
        F.layer_norm(gpu, (3,), cpu[0])  # error
        F.conv1d(gpu[None], cpu[None])  # error
        F.scaled_dot_product_attention(gpu[None], gpu[None], gpu[None], cpu)  # error
        torch.meshgrid(gpu[0], cpu[0], indexing="ij")  # error
        torch.equal(gpu, cpu)  # error
        torch.allclose(gpu, cpu)  # error
        gpu.repeat_interleave(torch.tensor([1, 2, 3]), 0)  # error
        gpu * gpu.to(1)  # error
        gpu * gpu.to(1).sum()  # error
        torch.add(gpu, gpu, out=cpu)  # error
        torch.empty(0).set_(gpu)  # error
        gpu.new_empty(0).set_(gpu) + torch.from_dlpack(gpu[1]) + torch.from_dlpack(torch.to_dlpack(gpu))
        gpu + torch.from_dlpack(torch.ones(3))  # error


@checked()
def test_cpu_scalars():
    gpu, scalar = torch.rand(3, device="cuda"), torch.tensor(0.5)
    for result in (gpu + scalar, scalar * gpu, gpu > scalar, gpu // scalar, torch.maximum(gpu, scalar)):
        assert result.device == CUDA0
    assert torch.where(gpu > 0, scalar, scalar).is_cuda
    gpu.masked_fill(gpu > 0, scalar).fill_(scalar).lerp_(gpu, scalar).addcmul_(gpu, gpu, value=scalar)
    F.binary_cross_entropy_with_logits(gpu, gpu, pos_weight=scalar)
    torch.addcmul(gpu, gpu, scalar)
    torch.addcmul(gpu, scalar, gpu)  # error
    torch.addcdiv(gpu, gpu, scalar)  # error
    gpu.clamp(max=scalar)  # error
    gpu + scalar[None]  # error
    gpu.sum() + torch.ones(3)  # error
    torch.stack([gpu.sum(), scalar])  # error
    scalar += gpu.sum()  # error


@checked()
def test_indexing():
    gpu, cpu = pair(3, 3)
    index = torch.tensor([0, 2])
    for result in (gpu[index], gpu[cpu > 0], gpu[[0, 1]], gpu[index.cuda(), index], gpu[np.arange(2)]):
        assert result.device == CUDA0
    assert cpu[index.cuda()[0]].device == cpu[: index.cuda()[1]].device == CPU
    cpu[index.cuda()]  # error
    cpu[gpu > 0]  # error
    gpu[index.to(1)]  # error
    gpu[0], cpu[:2], gpu[index], gpu[gpu > 0] = cpu[0], gpu[:2], torch.tensor(1.0), torch.ones(1)
    gpu[index], gpu[cpu > 0] = 0, 1
    cpu[index.cuda()] = 0  # A write moves its indices.
    gpu[index] = cpu[:2]  # error
    cpu[index] = gpu[:2]  # error


@checked()
def test_what_may_span_devices():
    gpu, cpu = pair(2, 3)
    assert gpu.copy_(cpu).is_cuda and cpu.copy_(gpu).is_cpu
    assert cpu.view_as(gpu).is_cpu and cpu.expand_as(gpu).is_cpu and cpu.type_as(gpu).is_cuda
    assert [each.is_cuda for each in torch.broadcast_tensors(gpu, cpu)] == [True, False]
    assert [each.device for each in torch._foreach_norm([gpu, cpu, gpu.to(1)])] == [CUDA0, CPU, CUDA1]
    scores = torch.rand(5, 1, 4, device="cuda").log_softmax(2)
    assert F.ctc_loss(scores, torch.tensor([[1, 2]]), torch.tensor([5]), torch.tensor([2])).is_cuda
    assert F.one_hot(gpu.long(), 3).is_cuda and F.pad(gpu, (1, 1)).is_cuda


@checked()
def test_what_needs_the_host():
    gpu, _ = pair(3, 2, 4)
    gpu.numpy()  # error
    np.asarray(gpu)  # error
    gpu.pin_memory()  # error
    gpu.numpy(force=True), gpu.cpu().numpy(), gpu.tolist()
    lengths = torch.tensor([3, 2])
    rnn.pack_padded_sequence(gpu, lengths.cuda())  # error
    gpu.tensor_split(lengths.cuda())  # error
    packed = rnn.pack_padded_sequence(gpu, lengths, enforce_sorted=False)
    assert packed.data.is_cuda and packed.batch_sizes.is_cpu
    padded, lengths = rnn.pad_packed_sequence(nn.LSTM(4, 4).cuda()(packed)[0])
    assert padded.is_cuda and lengths.is_cpu
    nn.LSTM(4, 4).cuda()(gpu, (torch.zeros(1, 2, 4),) * 2)  # error
    nn.GRU(4, 4).cuda()(gpu, torch.zeros(1, 2, 4))  # error


@checked()
def test_generators():
    on_gpu, on_cpu = torch.Generator("cuda").manual_seed(0), torch.Generator()
    assert isinstance(on_gpu, torch.Generator) and copy.deepcopy(on_gpu).device.type == "cuda"
    gpu = torch.rand(3, device="cuda", generator=on_gpu)
    torch.rand(3, generator=on_cpu)
    torch.rand(3, device="cuda", generator=on_cpu)  # error
    torch.rand(3, generator=on_gpu, out=gpu)
    torch.normal(0, 1, (3,), generator=on_gpu)  # error
    torch.randperm(3, generator=on_gpu)  # error
    torch.multinomial(gpu, 1, generator=on_cpu)  # error
    nn.init.normal_(gpu, generator=on_cpu)  # error
    torch.set_rng_state(torch.get_rng_state().cuda())  # error


@checked()
def test_where_new_tensors_are():
    gpu, cpu = torch.ones(2, device=1), torch.ones(2)
    size = gpu.long().sum()
    on_gpu = [
        *(
            torch.zeros_like(gpu),
            gpu.new_ones(3),
            gpu.new_tensor([1]),
            gpu.new(2),
            gpu.data,
            gpu[1:],
            gpu.half(),
        ),
        *(torch.as_tensor(gpu), torch.tensor([1], device=gpu.device), torch.ones_like(cpu, device="cuda:1")),
        *(cpu.to(gpu), cpu.cuda(1), cpu.to(torch.device(1)), copy.deepcopy(gpu), nn.Parameter(gpu)),
        *(
            gpu.to_sparse(),
            gpu.to_sparse().to_dense(),
            torch.vmap(torch.sin)(gpu),
            gpu.type("torch.cuda.IntTensor"),
        ),
    ]
    on_cpu = [
        *(torch.arange(size), torch.zeros(size), torch.tensor([size, size]), gpu.new_ones(1, device="cpu")),
        *(
            gpu.type(torch.FloatTensor),
            torch.Tensor(2),
            torch.from_numpy(np.ones(2)),
            cpu,
            cpu.new_zeros(size),
        ),
    ]
    assert [each.device for each in on_gpu] == [CUDA1] * len(on_gpu)
    assert [each.device for each in on_cpu] == [CPU] * len(on_cpu)
    assert torch.tensor([1.0], device="cuda", requires_grad=True).is_leaf
    assert gpu.to("meta").is_meta and torch.empty_like(gpu.to("meta"), device=0).is_cuda
    assert isinstance(torch.cuda.LongTensor([1]), torch.cuda.LongTensor)
    assert (gpu.type(), repr(gpu)) == ("torch.cuda.FloatTensor", "tensor([1., 1.], device='cuda:1')")
    cpu.to("cuda:2")  # error


@checked()
def test_a_move_copies():
    array = np.zeros(2)
    cpu = torch.from_numpy(array)
    gpu = torch.as_tensor(array, device="cuda").add_(1) + cpu.cuda().add_(1)
    assert gpu.to("cuda") is gpu and cpu.cpu() is cpu and array.tolist() == [0, 0]


@checked()
def test_default_and_current_device():
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.device == torch.tensor(1).device == CUDA0
        assert torch.ones(1, device="cpu").is_cpu
    torch.set_default_device("cuda")
    with torch.cuda.device(1):
        assert torch.ones(1).device == torch.get_default_device() == CUDA1
    first = torch.ones(2)
    torch.cuda.set_device(1)
    first + torch.ones(2)  # error
    first + torch.from_numpy(np.ones(2))  # error


@checked()
def test_an_error_has_no_sequel():
    gpu, cpu = pair(3)
    both = gpu + gpu.to(1)  # error
    both * 2 + gpu, both + gpu.to(1)
    both + cpu  # error
    picked = cpu[gpu > -1]  # error
    picked + cpu, picked + gpu, picked.numpy()
    total = torch.zeros(3)
    for _ in range(2):
        total += gpu  # error
    total / gpu, total.numpy()

    class Unmoved(nn.Sequential):
        def forward(self, x):
            x = self[0](x)  # error
            return self[1](x)

    model = Unmoved(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = torch.optim.Adam(model.parameters())
    F.mse_loss(model(gpu), gpu).backward()
    optimizer.step()


@checked()
def test_a_line_can_be_silenced():
    gpu, cpu = pair(3)
    gpu + cpu  # devir: ignore
    torch.add(
        gpu,
        cpu,
    )  # devir: ignore
    gpu - cpu  # error
