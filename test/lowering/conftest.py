import json

import pytest


@pytest.fixture
def slow_cpu(tmp_path, monkeypatch):
    """Calibrates a CPU beside which even a tiny model is worth a GPU."""
    figures = {"cpu": {"operations_per_second": 1e7}}
    (tmp_path / "calibration.json").write_text(json.dumps(figures))
    monkeypatch.setattr("devir.compiler.stored_calibration", lambda: tmp_path / "calibration.json")
