import pytest
import torch

import devir
from devir.frontend.dynamo import fallback
from devir.frontend.dynamo.cache import lookup


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The programs that the back end compiles."""
    made, compile = [], devir.compile

    def record(*args, **options):
        made.append(compile(*args, **options))
        return made[-1]

    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(devir, "compile", record)
    monkeypatch.setattr(lookup, "DEFAULT_SIZE", "0")  # Only the cache's own tests find graphs on disk.
    monkeypatch.setattr(fallback, "_warned", set())
    return made
