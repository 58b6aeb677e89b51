"""A model and a module with several entries that share weights and state."""

import torch

WIDTH = 256
X = torch.linspace(-1, 1, 3 * WIDTH).reshape(3, WIDTH)
_ROWS = ({0: torch.export.Dim("rows", min=1, max=8)},)
ENTRIES = {
    "forward": {"args": (X,), "dynamic_shapes": _ROWS},
    "remember": {"args": (X,), "dynamic_shapes": _ROWS},
    "recall": {},
}

TALLY = """
!t = tensor<2xf32>
func.func @add(%x: !t, %total: !t {devir.state}) -> (!t {devir.writes = 1}) {
  %0 = call @sum(%total, %x) : (!t, !t) -> !t
  return %0 : !t
}
func.func @read(%total: !t {devir.state}) -> !t {
  return %total : !t
}
func.func private @sum(%a: !t, %b: !t) -> !t {
  %0 = "devir.add"(%a, %b) : (!t, !t) -> !t
  return %0 : !t
}
"""


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.body, self.head = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 4)
        self.requires_grad_(False)
        self.register_buffer("total", torch.linspace(0, 1, WIDTH))

    def forward(self, x):
        return self.head(self.body(x) + self.total)

    def remember(self, x):
        self.total += self.body(x).tanh().sum(0)

    def recall(self):
        return self.head(self.total[None])


def assert_like_eager(program, model):
    for rows in (1, 3, 3):
        assert program["remember"](X[:rows]) is model.remember(X[:rows])
        torch.testing.assert_close(program["recall"](), model.recall(), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(program["forward"](X[:rows]), model(X[:rows]), rtol=1e-4, atol=1e-4)
