"""The parts of `benchmarks/run.py`. docs/reference/performance.md describes the method."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "bench"
