import asyncio
import threading

import numpy as np
import pytest

import devir
from devir.runtime.device import Device


def defaults():
    return str(devir.get_default_device_type()), devir.get_default_device_ordinal()


@pytest.fixture(autouse=True)
def restore_defaults():
    yield
    devir.set_default_device_type("cpu")
    devir.set_default_device_ordinal(0)


def test_the_default_starts_as_cpu_and_ordinal_0():
    assert defaults() == ("cpu", 0)
    assert devir.get_default_device_type() == 0


def test_setters_reach_every_thread():
    devir.set_default_device_type("CUDA")
    devir.set_default_device_ordinal(np.int64(127))
    seen = []
    thread = threading.Thread(target=lambda: seen.append(defaults()))
    thread.start()
    thread.join()
    assert seen == [("cuda", 127)]


def test_a_bare_cuda_takes_the_default_ordinal_and_a_stated_index_wins():
    devir.set_default_device_ordinal(3)
    resolved = [str(Device.of(name).resolved()) for name in ("cuda", "cuda:0", "cpu")]
    assert resolved == ["cuda:3", "cuda:0", "cpu"]


def test_blocks_nest_and_undo_what_was_set_inside_them():
    with devir.default_device("cuda:1"):
        with pytest.raises(KeyError), devir.default_device("cpu"):
            assert defaults() == ("cpu", 1)
            devir.set_default_device_ordinal(5)
            assert defaults() == ("cpu", 5)
            raise KeyError
        assert defaults() == ("cuda", 1)
    assert defaults() == ("cpu", 0)


def test_a_block_is_private_to_its_thread():
    barrier, seen = threading.Barrier(3, timeout=60), {}

    def work(ordinal):
        with devir.default_device(f"cuda:{ordinal}"):
            barrier.wait()
            seen[ordinal] = defaults()
            barrier.wait()

    threads = [threading.Thread(target=work, args=(ordinal,)) for ordinal in (1, 2)]
    for thread in threads:
        thread.start()
    barrier.wait()
    seen["main"] = defaults()
    barrier.wait()
    for thread in threads:
        thread.join()
    assert seen == {1: ("cuda", 1), 2: ("cuda", 2), "main": ("cpu", 0)}


def test_a_block_is_private_to_its_task():
    async def work(ordinal):
        with devir.default_device(f"cuda:{ordinal}"):
            await asyncio.sleep(0)
            return defaults()

    async def bystander():
        return defaults()

    async def main():
        return await asyncio.gather(work(1), work(2), bystander())

    assert asyncio.run(main()) == [("cuda", 1), ("cuda", 2), ("cpu", 0)]


def test_a_task_started_inside_a_block_cannot_change_it():
    async def child():
        inherited = defaults()
        devir.set_default_device_ordinal(7)
        return inherited, defaults()

    async def main():
        with devir.default_device("cuda:1"):
            return await asyncio.create_task(child()), defaults()

    assert asyncio.run(main()) == ((("cuda", 1), ("cuda", 7)), ("cuda", 1))


@pytest.mark.parametrize("ordinal", [-1, 128, 1.0, "1", True, None])
def test_bad_ordinals_are_refused(ordinal):
    with pytest.raises(devir.Error, match="from 0 to 127"):
        devir.set_default_device_ordinal(ordinal)
    assert defaults() == ("cpu", 0)


@pytest.mark.parametrize("device_type", ["tpu", "cuda:1", 2, True, None])
def test_bad_types_are_refused(device_type):
    with pytest.raises(devir.Error, match="use 'cpu' or 'cuda'"):
        devir.set_default_device_type(device_type)
    assert defaults() == ("cpu", 0)


@pytest.mark.parametrize("device", ["cuda:128", "cuda:-1", "cuda:", "cpu:1", "gpu", "", None])
def test_bad_devices_are_refused(device):
    with pytest.raises(devir.Error, match="use "), devir.default_device(device):
        pass
