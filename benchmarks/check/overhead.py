"""Prints the CPU time of `train.py`, alone and under `devir check`, on one thread."""

import os
import resource
import subprocess
import sys
from pathlib import Path

SCRIPT = str(Path(__file__).with_name("train.py"))
CHECK = [str(Path(sys.executable).with_name("devir")), "check"]
EPOCHS = {"mlp": 30, "convnet": 5, "transformer": 5}


def cpu_seconds(command: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, check=True, capture_output=True, env=environment)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    for name, epochs in EPOCHS.items():
        plain, checked = (cpu_seconds([*run, SCRIPT, name, str(epochs)]) for run in ([sys.executable], CHECK))
        print(
            f"{name}, {epochs} epochs: {plain:.1f} s plain, {checked:.1f} s checked, {checked / plain:.2f}x"
        )
