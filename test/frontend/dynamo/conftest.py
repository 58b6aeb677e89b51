import pytest
import torch

import devir
from devir import torch_backend
from devir.frontend.dynamo import fallback


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The programs that the back end compiles."""
    made = []

    def record(*args, **options):
        made.append(devir.compile(*args, **options))
        return made[-1]

    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(torch_backend, "compile", record)
    monkeypatch.setattr(fallback, "_warned", set())
    return made
