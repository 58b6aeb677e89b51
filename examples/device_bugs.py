"""This model runs on the CPU, and would crash on a GPU. Run `devir check examples/device_bugs.py`."""

import torch


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = torch.ones(8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + torch.arange(8)
        return x * self.scale


device = "cuda" if torch.cuda.is_available() else "cpu"
model = Model().to(device)
for _ in range(100):
    total = model(torch.randn(4, 8).to(device)).sum().item()
