"""Code that was written for GPUs, on a PyTorch that need not have any."""

import copy

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import devir
from devir.dialect.types import device_of
from devir.frontend.model import import_model
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.memory.storage import Storage
from devir.runtime.tensor import Tensor

from support.eager import assert_same, imported, operations

X = torch.arange(6.0).reshape(2, 3)


def example_on(device):
    return Tensor.dense(Storage(0, 24, Device.of(device)), DType.float32, (2, 3))


def results_of(module):
    with module.editing():
        return [str(device_of(result)) for result in module.entry().type.results]


def devices_of(module, name):
    with module.editing():
        return [str(device_of(op.result.type)) for op in operations(module)[f"devir.{name}"]]


@pytest.mark.parametrize("open_devices", [False, True])
def test_results_are_where_eager_has_them(open_devices):
    def model(x, y):
        with torch.device("cuda:3"):
            scoped = torch.ones(2)
        return {
            "cuda": [
                x.cuda(),
                y.to("cuda"),
                torch.ones(2, device="cuda"),
                x.cuda().new_zeros(1),
                x.cuda()[0],
            ],
            "cuda:1": [
                *(
                    y + torch.tensor(2.0),
                    torch.tensor(2.0) * y,
                    x.to(y),
                    x.type_as(y),
                    x.to(y.device, torch.half),
                ),
                *(
                    torch.arange(3, device=y.device),
                    torch.zeros_like(y),
                    y.new_tensor([1]),
                    y.long(),
                    y.max(0)[1],
                ),
                *(y[torch.tensor([0])], torch.ones_like(y).copy_(x), torch.as_tensor(x, device=y.device)),
            ],
            "cuda:2": [x.cuda(2), x.to(device=torch.device("cuda", 2)), torch.tensor([1.0], device="cuda:2")],
            "cuda:3": [scoped],
            "cpu": [
                y.cpu(),
                x.pin_memory(),
                torch.ones_like(y, device="cpu"),
                x.clone().copy_(y),
                x.view_as(y),
            ],
        }

    module, convention = import_model(model, (X, example_on("cuda:1")), open_devices=open_devices)
    module.verify()
    for wanted, found in convention.result.unflatten(iter(results_of(module))).items():
        assert found == [wanted] * len(found)


def test_the_model_sees_its_devices():
    def model(x):
        y = x.cuda(1)
        return x.is_cuda, y.is_cuda, y.is_cpu, str(y.device), y.get_device(), (y + 1).device == y.device

    assert imported(model, X)(X) == (False, True, False, "cuda:1", 1, True)


def test_a_mismatch_is_let_through():
    module, _ = import_model(nn.Linear(3, 3), (example_on("cuda:1"),))
    assert devices_of(module, "constant") == ["cpu", "cpu"]
    assert devices_of(module, "matmul") == ["cuda:1"]
    assert "devir.copy" not in operations(module)


def test_a_moved_tensor_is_a_copy_and_devices_survive_a_second_trace():
    def model(x):
        host = x + 1
        moved = host.cuda()
        moved[0] = 9
        same = moved.cuda()
        same[1] = host[0]
        return host, moved

    run = imported(model, X)
    assert_same(run(X), (X + 1, torch.tensor([[9.0, 9, 9], [1, 2, 3]])))
    assert results_of(run.module) == ["cpu", "cuda"]
    assert set(devices_of(run.module, "concat")) == {"cuda"}


def test_open_devices_keep_only_what_the_user_named():
    layer = nn.Linear(3, 3)

    def model(x):
        y = layer(x) + torch.zeros(3, device=x.device) + torch.ones(3, device="cuda:1").to(x.device)
        return y.cpu().tanh()

    module, _ = import_model(model, (X,), open_devices=True)
    assert devices_of(module, "full") == ["None", "cuda:1"]
    assert devices_of(module, "copy") == ["cpu", "cpu"]
    assert {
        device for name in ("constant", "matmul", "add", "tanh") for device in devices_of(module, name)
    } == {"None"}


class OnGpu(torch.Tensor):
    """Says that it is on cuda:1, and can only be detached or copied to the host."""

    @staticmethod
    def __new__(cls, data):
        tensor = torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=data.dtype, device="cuda:1")
        tensor.host = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return OnGpu(args[0].host)
        assert func is torch.ops.aten._to_copy.default and kwargs["device"].type == "cpu"
        return args[0].host.clone()


def test_tensors_that_are_really_on_a_gpu():
    layer, offset = nn.Linear(3, 3), OnGpu(X)
    expected = layer(X) + X
    for name, parameter in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(OnGpu(parameter.detach()), requires_grad=False))
    layer.register_forward_hook(lambda module, args, result: result + offset)
    run = imported(layer, OnGpu(X))
    assert_same(run(X), expected)
    assert devices_of(run.module, "constant") == ["cuda:1"] * 3
    assert results_of(run.module) == ["cuda:1"]
    assert all(parameter.is_cuda for parameter in pytree.tree_leaves(list(layer.parameters())))


def test_an_unknown_device_is_refused_with_its_line():
    with pytest.raises(devir.Error, match=r"test_devices.py:\d+:\d+: error: unknown device 'mps'"):
        import_model(lambda x: x.to("mps"), (X,))


def test_legacy_types_and_constructors():
    def model(x):
        made = x.new(2, 3).zero_(), x.new([1, 2]), x.new(x.size()).fill_(1), x.data.new(1).long().zero_()
        return *made, x.new().sum(), x.type("torch.LongTensor"), x.type(x.type()), x.type(torch.int32)

    assert_same(imported(model, X)(X), model(X))
    run = imported(lambda x: model(x.cuda()), X)
    assert results_of(run.module) == ["cuda"] * 5 + ["cpu", "cuda", "cuda"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cuda_autocast(dtype):
    layer, functional = nn.Linear(3, 3), nn.functional

    def model(host):
        x = host.cuda()
        with torch.autocast("cuda", dtype):
            y = layer(x).relu_()
            attended = functional.scaled_dot_product_attention(*[x[None, None]] * 3)
            convolved = functional.conv1d(x[None], x[None])
            return (
                y,
                y @ x.T,
                attended,
                convolved,
                y.softmax(0),
                functional.layer_norm(y, [3]),
                y.sum(),
                y**2,
                x + y,
                host @ host.T,
            )

    results = imported(model, X)(X)
    assert [each.dtype for each in results] == [dtype] * 4 + [torch.float32] * 6
    with torch.no_grad():
        assert_same(results[0], copy.deepcopy(layer).to(dtype)(X.to(dtype)).relu())


def test_autocast_for_another_device_changes_nothing():
    with torch.autocast("cpu"):
        run = imported(lambda x: x.cuda() @ x.cuda().T, X)
    assert_same(run(X), X @ X.T)


def test_cuda_autocast_inside_a_python_function_of_pytorchs_is_refused():
    def model(x):
        with torch.autocast("cuda"):
            return attention(*[x.cuda()] * 3)

    attention = nn.MultiheadAttention(3, 1).eval()
    with pytest.raises(devir.Error, match=r"test_devices.py:\d+.*CUDA autocast would change .* aten.linear"):
        import_model(model, (X,))


def test_device_map_may_name_a_weight():
    model = nn.Sequential(nn.Linear(3, 100), nn.Linear(100, 3))
    program = devir.compile(model, (X,), device_map={"0": 0, "1.weight": 1, "1.bias": 1})
    assert "cuda:1" in str(program.explain())
    with pytest.raises(devir.Error, match=r"did you mean '1\.weight'"):
        devir.compile(model, (X,), device_map={"1.weights": 1})


@pytest.mark.parametrize("target", [lambda x: x, lambda x: x.device], ids=["tensor", "device"])
def test_a_module_that_moves_to_its_input_names_no_device(target):
    layer = nn.Linear(3, 3)

    def model(x):
        return layer.to(target(x))(x)

    assert len(devices_of(import_model(model, (X,), open_devices=True)[0], "copy")) == 1
    there_and_back = ["cuda:1", "cuda:1", "cpu", "cpu"]  # The moved weights are state.
    assert devices_of(import_model(model, (example_on("cuda:1"),))[0], "copy") == there_and_back
