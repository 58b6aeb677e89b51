"""The rules agree with the sources that the installed PyTorch carries."""

import re
from pathlib import Path

import pytest
import torch
import torchgen

from devir.frontend.check.pretend import autocast, kernels
from devir.frontend.device_rules import Operand, family, find_conflict
from devir.runtime.device import CPU, Device

GPU = Device.of("cuda:0")


def accepts_cpu_scalar(name, keywords=("self", "other"), position=1):
    operands = [Operand(keyword, torch.ones(2), GPU) for keyword in keywords]
    operands[position] = Operand(keywords[position], torch.tensor(1.0), CPU)
    return find_conflict(name, operands) is None


def test_an_op_whose_cuda_wrapper_checks_devices_refuses_a_cpu_scalar():
    source = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text(
        "utf-8"
    )
    checked = {
        family(re.match(r"\w+", entry)[0])
        for entry in source.split("\n- func: ")[1:]
        if re.match(r"[\w.]+\(Tensor\S* self, Tensor\?? \w", entry)
        and re.search(r"\bCUDA\b.*:|structured_delegate", entry)
        and "NoCheck" not in entry
        and "backward" not in entry
    }
    assert len(checked) > 30
    assert {name for name in checked if accepts_cpu_scalar(name)} == set()


@pytest.mark.parametrize(
    "name", ["add", "maximum", "pow", "eq", "floor_divide", "mse_loss", "smooth_l1_loss", "addcdiv", "clamp"]
)
def test_tensor_iterator_takes_the_same_cpu_scalars(name):
    """The C++ kernel treats `meta` as it does any device that is not the CPU, until it comes to compute."""
    packet = getattr(torch.ops.aten, name)
    op = next(getattr(packet, each) for each in ("Tensor_Tensor", "Tensor", "default") if each in packet)
    others = [torch.ones(2, device="meta")] * (2 if name == "addcdiv" else 1)
    with pytest.raises(RuntimeError) as raised:
        op._op_dk(torch._C.DispatchKey.CPU, *others, torch.tensor(1.0))
    assert accepts_cpu_scalar(name) == ("same device" not in str(raised.value))


def test_only_a_read_refuses_an_index_from_another_device():
    x, index, cpu = torch.ones(2), torch.zeros(1, dtype=torch.long, device="meta"), torch._C.DispatchKey.CPU
    operands = [Operand("self", x, CPU), Operand("indices", index, GPU)]
    with pytest.raises(RuntimeError, match="indices should be"):
        torch.ops.aten.index.Tensor._op_dk(cpu, x, [index])
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta"):
        torch.ops.aten._index_put_impl_.default._op_dk(cpu, x, [index], x[0].clone())
    assert find_conflict("index", operands) and not find_conflict("index_put", operands)


@pytest.mark.parametrize(
    ("macro", "names"),
    [
        ("LOWER_PRECISION_FP", kernels.LOWER_PRECISION),
        ("FP32", autocast.FLOAT32),
        ("FP32_SET_OPT_DTYPE", autocast.FLOAT32),
        ("PROMOTE", autocast.WIDEST),
    ],
)
def test_autocast_lists(macro, names):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text("utf-8")
    listed = re.findall(r"\b_\((\w+)", re.search(rf"#define AT_FORALL_{macro}\(_\)((.*\\\n)*.*)", header)[1])
    # Python reaches these through functions of other names.
    indirect = re.compile(r"_?upsample|_thnn|_scaled_dot|nll_loss2d|grid_sampler")
    assert listed and {name for name in listed if not indirect.match(name)} <= names
