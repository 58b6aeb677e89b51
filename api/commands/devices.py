"""List the devices that programs can run on, or say why there is no GPU."""

from __future__ import annotations

import argparse

from devir.runtime.cuda import drivers
from devir.runtime.errors import DeviceError
from devir.runtime.threads import thread_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> None:
    import llvmlite.binding as llvm

    print(f"cpu     {llvm.get_host_cpu_name()}, threads: {thread_count(None)}")
    try:
        driver = drivers.machine().driver
    except DeviceError as error:
        print(f"cuda    {error}")
        return
    for ordinal in range(driver.count):
        print(f"{f'cuda:{ordinal}':<7} {driver.properties(ordinal)}")
    if not driver.is_emulated:
        from devir.runtime.cuda import cublas

        try:
            cublas.library()
        except DeviceError as error:
            print(f"cuda    {error}")
