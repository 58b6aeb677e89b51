"""List the devices that programs can run on, or say why there is no GPU."""

from __future__ import annotations

import argparse

from devir.runtime.cpu.features import ARCHITECTURE
from devir.runtime.cpu.threads import thread_count
from devir.runtime.cuda import machines
from devir.runtime.errors import DeviceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calibrate",
        action="store_true",
        help="measure the CPU and each real GPU, and keep the figures for device='auto'",
    )


def run(options: argparse.Namespace) -> None:
    _list()
    if options.calibrate:
        from devir.calibration import calibrate

        measured, path = calibrate()
        for device, figures in measured.items():
            print("", *(f"{device:<7} {name:<24} {value:.3g}" for name, value in figures.items()), sep="\n")
        if machines.is_emulating():
            print("\nthe GPUs are emulated, so they were not measured")
        print(f"\nstored in {path}")


def _list() -> None:
    print(f"cpu     {ARCHITECTURE}, threads: {thread_count(None)}")
    try:
        driver = machines.machine().driver
    except DeviceError as error:
        print(f"cuda    {error}")
        return
    for ordinal in range(driver.count):
        print(f"{f'cuda:{ordinal}':<7} {driver.properties(ordinal)}")
    if not driver.is_emulated:
        from devir.runtime.cuda.libraries import cublas

        try:
            cublas.library()
        except DeviceError as error:
            print(f"cuda    {error}")
