"""Reaches the plugin's op from PyTorch, by its pattern and by an import rule, on both device types."""

import torch
from bias_silu import BiasSilu, FuseBiasSilu

import devir


@torch.library.custom_op("acme::bias_silu", mutates_args=())
def bias_silu(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(x + bias)


@bias_silu.register_fake
def _(x, bias):
    return x + bias


@devir.ext.import_rule("acme::bias_silu")
def _(x, bias):
    return BiasSilu()(x, bias)


def model(x, bias):
    y = x + bias
    return bias_silu(y * y.sigmoid(), bias)


def main() -> None:
    args = torch.randn(5, 8), torch.randn(8)
    print(devir.to_ir(model, args, passes=[FuseBiasSilu]))
    with devir.emulate_cuda(count=1):
        for device in ("cpu", "cuda:0"):
            program = devir.compile(model, args, device=device, passes=[FuseBiasSilu])
            torch.testing.assert_close(program(*args), model(*args))
            print(f"It agrees with PyTorch on {'an emulated ' * (device != 'cpu')}{device}.")


if __name__ == "__main__":
    main()
