"""A strict stand-in for the calls that devir makes to CuPy and cuBLAS, which runs them on the emulator.

Its functions have CuPy's parameters; test_cupy.py compares them with the real package's.
"""

import ctypes
import functools
import gc
import itertools
import re
import threading
import types
from array import array

import numpy as np

import devir
from devir.runtime.cuda import machines
from devir.runtime.cuda.driver import gather, libcuda
from devir.runtime.cuda.driver.cupy_driver import CupyDriver
from devir.runtime.cuda.driver.interface import Direction, Geometry
from devir.runtime.cuda.emulator.driver import EmulatedDriver
from devir.runtime.cuda.emulator.streams import Task
from devir.runtime.cuda.libraries import cublas, cublaslt
from devir.runtime.device import Device
from devir.runtime.dtypes import DType
from devir.runtime.memory.allocator import CpuAllocator
from devir.runtime.memory.layout import StridedView
from devir.runtime.memory.storage import Storage
from devir.runtime.tensor import Tensor

from support.fake_cublas import fake_cublas, fake_cublaslt
from support.fake_libcuda import Captures, CUDARuntimeError, fake_libcuda

CONTEXTS = 1000  # A device's context is this plus its ordinal.


class Uninterrupted:
    """The emulator's lock. No destructor can run inside a real driver's call, and call the driver again."""

    def __init__(self):
        self._lock, self._was_collecting = threading.RLock(), []

    def __enter__(self):
        self._lock.acquire()
        self._was_collecting.append(gc.isenabled())
        gc.disable()

    def __exit__(self, *error):
        was_collecting = self._was_collecting.pop()
        self._lock.release()
        if was_collecting:
            gc.enable()


class Gpus:
    """The state behind the fakes. Every object has a number, and must be destroyed on its own device."""

    def __init__(self, count, memory):
        self.emulator = EmulatedDriver(count, memory)
        self.emulator._lock = Uninterrupted()
        self.objects, self.numbers, self.peers = {}, itertools.count(1 << 20), set()
        # What the emulator needs beyond CuPy's arguments.
        self.told, self.extents = threading.local(), {}
        self.captures = Captures(self)
        self.pool = []  # the blocks that CuPy's pool holds, though no array does

    def ordinal(self):
        """CUDA's runtime starts cuda:0 in a thread that has no context."""
        if self.emulator.selection() is None:
            self.emulator.select(0)
        return self.emulator.selection()

    def add(self, kind, value, number=None):
        number = number or next(self.numbers)
        self.objects[kind, number] = self.ordinal(), value
        return number

    def get(self, kind, number):
        return self.objects[kind, number][1]

    def remove(self, kind, number):
        assert self.objects.pop((kind, number))[0] == self.ordinal()

    def allocate(self, kind, size):
        self.ordinal()
        self.captures.potentially_unsafe()
        try:
            handle = self.emulator.allocate(size, kind == "pinned")
        except MemoryError:
            raise CUDARuntimeError(2) from None
        return self.add(kind, handle, handle.value)

    def free(self, kind, address):
        """CUDA says only that it may wait for the work that uses the memory."""
        self.captures.potentially_unsafe()
        block = self.emulator.memory.find(address)  # The collector may have taken the whole fake first.
        uses = block.uses if block else {}
        assert all(each.latest <= stream.ended for stream, each in uses.items()), "freed while in use"
        self.remove(kind, address)

    def finish_device(self):
        self.captures.waiting_for_device()
        self.emulator.finish_stream(0)
        for (kind, number), (owner, _) in list(self.objects.items()):
            if (kind, owner) == ("stream", self.ordinal()):
                self.emulator.finish_stream(number)


def strict(cls):
    """Cython takes only true integers where CuPy declares them."""

    def checked(method):
        @functools.wraps(method)
        def call(self, *args):
            assert all(type(arg) in (int, bytes, str) for arg in args), (method.__name__, args)
            return method(self, *args)

        return call

    for name, member in list(vars(cls).items()):
        if isinstance(member, types.FunctionType) and not name.startswith("_"):
            setattr(cls, name, checked(member))
    return cls


@strict
class Runtime:
    CUDARuntimeError = CUDARuntimeError
    hostAllocPortable = streamNonBlocking = 1
    eventDefault, eventDisableTiming, streamCaptureModeRelaxed = 0, 2, 2
    memcpyDeviceToDevice = 3

    def __init__(self, gpus):
        self._gpus, self._emulator = gpus, gpus.emulator

    def getDeviceCount(self):
        return self._emulator.count

    def getDeviceProperties(self, device):
        return {"name": b"Fake", "totalGlobalMem": 1 << 30, "major": 8, "minor": 0}

    def getDevice(self):
        return self._emulator.selection() or 0

    def setDevice(self, device):
        self._emulator.select(device)

    def memGetInfo(self):
        ordinal = self._gpus.ordinal()
        return self._emulator.free_memory(ordinal), self._emulator.properties(ordinal).memory

    def deviceSynchronize(self):
        self._gpus.finish_device()

    def malloc(self, size):
        return self._gpus.allocate("memory", size)

    def free(self, ptr):
        self._gpus.free("memory", ptr)

    def hostAlloc(self, size, flags):
        assert flags == self.hostAllocPortable
        return self._gpus.allocate("pinned", size)

    def freeHost(self, ptr):
        self._gpus.free("pinned", ptr)

    def streamCreateWithFlags(self, flags):
        assert flags == self.streamNonBlocking
        self._gpus.ordinal()
        handle = self._emulator.new_stream()
        return self._gpus.add("stream", handle, handle.value)

    def streamDestroy(self, stream):
        self._gpus.remove("stream", stream)

    def streamSynchronize(self, stream):
        self._gpus.captures.potentially_unsafe()
        self._emulator.finish_stream(stream)

    def eventCreateWithFlags(self, flags):
        return self._gpus.add("event", self._emulator.new_event({0: True, 2: False}[flags]))

    def eventDestroy(self, event):
        self._gpus.remove("event", event)

    def eventRecord(self, event, stream):
        self._emulator.record(self._gpus.get("event", event), stream)

    def streamWaitEvent(self, stream, event, flags=0):
        self._emulator.wait(self._gpus.get("event", event), stream, {0: False, 1: True}[flags])

    def eventSynchronize(self, event):
        self._gpus.captures.potentially_unsafe()
        self._emulator.finish_event(self._gpus.get("event", event))

    def eventElapsedTime(self, start, end):
        return 1000 * self._emulator.seconds_between(
            *(self._gpus.get("event", each) for each in (start, end))
        )

    def memcpyAsync(self, dst, src, size, kind, stream):
        self._emulator.copy(dst, src, size, Direction(kind), stream)

    def memsetAsync(self, ptr, value, size, stream):
        assert value == 0
        self._emulator.clear(ptr, size, stream)

    def deviceCanAccessPeer(self, device, peerDevice):
        return int(device != peerDevice)

    def deviceEnablePeerAccess(self, peerDevice):
        if (self.getDevice(), peerDevice) in self._gpus.peers:
            raise CUDARuntimeError(704)
        self._gpus.peers.add((self.getDevice(), peerDevice))

    def memcpyPeerAsync(self, dst, dstDevice, src, srcDevice, size, stream):
        assert dstDevice == self.getDevice()
        self._emulator.copy_from_peer(dst, src, srcDevice, size, stream)

    def streamBeginCapture(self, stream, mode=2):
        self._gpus.captures.begin(stream, mode)

    def streamEndCapture(self, stream):
        return self._gpus.add("graph", self._gpus.captures.end(stream))

    def graphInstantiate(self, graph):
        nodes = [entries.copy for _, _, entries in self._gpus.get("graph", graph).nodes]
        return self._gpus.add("executable", (graph, self._emulator.instantiate(nodes)))

    def graphDestroy(self, graph):
        self._gpus.remove("graph", graph)

    def graphExecDestroy(self, graphExec):
        self._gpus.remove("executable", graphExec)

    def graphLaunch(self, graphExec, stream):
        self._emulator.replay(self._gpus.get("executable", graphExec)[1], stream)


@strict
class Driver:
    def __init__(self, gpus):
        self._gpus, self._emulator, self._functions = gpus, gpus.emulator, {}
        self._allowed_shared_bytes = {}

    def ctxGetCurrent(self):
        return 0 if self._emulator.selection() is None else CONTEXTS + self._emulator.selection()

    def ctxSetCurrent(self, ctx):
        assert ctx == 0 or ctx - CONTEXTS in self._emulator.started
        self._emulator.restore(ctx - CONTEXTS if ctx else None)

    def moduleLoadData(self, image):
        assert image.decode() in self._gpus.told.code.ptx
        return self._gpus.add("module", (self._gpus.told.code, image.decode()))

    def moduleUnload(self, module):
        self._gpus.remove("module", module)

    def moduleGetFunction(self, module, funcname):
        kernel = self._emulator.load(self._gpus.get("module", module)[0], [funcname])[funcname]
        number = next(self._gpus.numbers)
        self._functions[number] = module, kernel
        return number

    def funcSetAttribute(self, f, attribute, value):
        assert attribute == 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._allowed_shared_bytes[f] = value

    def launchKernel(
        self, f, grid_dim_x, grid_dim_y, grid_dim_z, block_dim_x, block_dim_y, block_dim_z,
        shared_mem_bytes, stream, kernel_params, extra,
    ):  # fmt: skip
        grid, block = [grid_dim_x, grid_dim_y, grid_dim_z], [block_dim_x, block_dim_y, block_dim_z]
        kernel, geometry, pointers = self._launch(f, grid, block, shared_mem_bytes, kernel_params, extra)
        if kernel.name != gather.NAME:
            return self._emulator.launch(kernel, geometry, pointers, self._gpus.told.extents, stream)
        text, names = self._code(f)
        values = {
            name: ctypes.c_int64.from_address(at).value for name, at in zip(names, pointers, strict=True)
        }
        run = functools.partial(interpret, text, values, grid_dim_x, block_dim_x)
        return self._emulator._enqueue(stream, Task(kernel.name, (), run))

    def _code(self, function):
        """Its PTX, and the names of its parameters."""
        module, kernel = self._functions[function]
        _, text = self._gpus.get("module", module)
        return text, re.findall(
            r"\.param \.[ubf]64[^,)]*?(\w+)\s*(?:,|$)", _parameter_list(text, kernel.name)
        )

    def _launch(self, function, grid, block, shared_bytes, parameters, extra):
        """The emulator's kernel, geometry and pointers."""
        assert not extra and shared_bytes <= self._allowed_shared_bytes.get(function, 48 << 10)
        assert grid[1:] == block[1:] == [1, 1]
        pointers = array("q", ctypes.string_at(parameters, 8 * len(self._code(function)[1])))
        return self._functions[function][1], Geometry(grid[0], block[0], shared_bytes), pointers


def _parameter_list(text, name):
    return text.partition(f".entry {name}(")[2].partition(")")[0]


def interpret(text, parameters, blocks, threads):
    """Runs straight-line PTX that uses only the instructions of the gather kernel."""
    lines = [line.split() for line in re.sub(r"[\[\],]", "", text.partition("{")[2]).split(";")[:-1]]
    operations = {
        "mov": lambda a: a,
        "cvt": lambda a: a,
        "mad": lambda a, b, c: a * b + c,
        "rem": lambda a, b: a % b,
        "div": lambda a, b: a // b,
        "setp": lambda a, b: a >= b,
    }
    for block, thread in itertools.product(range(blocks), range(threads)):
        values = {**parameters, "%ctaid.x": block, "%tid.x": thread}
        for name, *operands in lines:
            if name == "ret" or (name.startswith("@") and values[name[1:]]):
                break
            if name[0] in ".@":
                continue
            target, sources = operands[0], [int(x) if x.isdigit() else values[x] for x in operands[1:]]
            if name == "ld.param.u64":
                values[target] = sources[0]
            elif name.startswith(("ld.", "st.")):
                word, address = (
                    getattr(ctypes, f"c_uint{name[4:]}"),
                    sources[0] if name[0] == "l" else values[target],
                )
                assert address % ctypes.sizeof(word) == 0, "misaligned"
                if name[0] == "l":
                    values[target] = word.from_address(address).value
                else:
                    word.from_address(address).value = sources[0]
            else:
                values[target] = operations[name.partition(".")[0]](*sources)


def fake_cupy(gpus):
    """Its arrays' work is queued in the current stream, and is as late as the emulator's."""
    runtime, emulator, current_streams = Runtime(gpus), gpus.emulator, {}

    class CudaDevice:
        def __init__(self, device):
            self.id, self._outer = device, []

        def __enter__(self):
            self._outer.append(runtime.getDevice())
            emulator.select(self.id)

        def __exit__(self, *error):
            runtime.setDevice(self._outer.pop())

    class Stream:
        def __init__(self, non_blocking=None):
            self.ptr = runtime.streamCreateWithFlags(1) if non_blocking else 0

        def __enter__(self):
            self._outer, current_streams[gpus.ordinal()] = get_current_stream(), self
            return self

        def __exit__(self, *error):
            current_streams[gpus.ordinal()] = self._outer

        def synchronize(self):
            runtime.streamSynchronize(self.ptr)

        def begin_capture(self, mode=None):
            runtime.streamBeginCapture(self.ptr, runtime.streamCaptureModeRelaxed if mode is None else mode)

        def end_capture(self):
            graph = runtime.graphInstantiate(runtime.streamEndCapture(self.ptr))
            return types.SimpleNamespace(launch=lambda: runtime.graphLaunch(graph, get_current_stream().ptr))

    def get_current_stream(device_id=-1):
        return current_streams.get(gpus.ordinal() if device_id < 0 else device_id) or Stream()

    class ndarray:
        def __init__(self, shape, dtype):
            self.shape, self.dtype, self.device = shape, np.dtype(dtype), CudaDevice(gpus.ordinal())
            layout = np.empty(shape, dtype)
            self.nbytes, self._strides = (
                layout.nbytes,
                tuple(each // layout.itemsize for each in layout.strides),
            )
            self._memory = emulator.allocate(max(self.nbytes, 1), False)
            self.data = types.SimpleNamespace(ptr=self._memory.value)
            self.flags = types.SimpleNamespace(c_contiguous=True)

        def __setitem__(self, index, source):
            assert index is ...
            stream = get_current_stream().ptr
            emulator.copy(self.data.ptr, source.data.ptr, self.nbytes, Direction.WITHIN, stream)

        def view_of(self, shape, strides, offset):
            view = object.__new__(ndarray)
            vars(view).update(vars(self), shape=shape, _strides=strides)
            view.data = types.SimpleNamespace(ptr=self.data.ptr + offset * self.dtype.itemsize)
            view.flags = types.SimpleNamespace(c_contiguous=strides == self._strides)
            return view

        def __dlpack_device__(self):
            return 2, self.device.id

        def __dlpack__(self, *, stream=None, max_version=None):
            event = emulator.new_event()
            emulator.record(event, get_current_stream().ptr)
            if stream is not None:  # As in PyTorch, whose default is not to wait.
                emulator.wait(event, 0 if stream == 1 else stream)
            storage = Storage(self.data.ptr, self.nbytes, Device.of(f"cuda:{self.device.id}"), owner=self)
            storage.allocator = CpuAllocator()  # so that exporting does not wait
            view = Tensor(storage, DType.of(self.dtype), self.shape, self._strides)
            return view.__dlpack__(max_version=max_version)

        def copy(self, order):
            copy, view = (
                ndarray(self.shape, self.dtype),
                StridedView(self.shape, self._strides, self.dtype.itemsize),
            )
            emulator.gather(copy.data.ptr, self.data.ptr, view, get_current_stream().ptr)
            return copy

    def asarray(host):
        made, host = ndarray(host.shape, host.dtype), np.ascontiguousarray(host)
        emulator.copy(
            made.data.ptr, host.ctypes.data, made.nbytes, Direction.UPLOAD, get_current_stream().ptr
        )
        return made

    def from_dlpack(source):
        tensor, shared = (
            devir.from_dlpack(types.SimpleNamespace(__dlpack__=source.__dlpack__)),
            object.__new__(ndarray),
        )
        vars(shared).update(
            shape=tensor.shape, dtype=tensor.dtype.numpy, device=CudaDevice(tensor.device.index)
        )
        shared.data = types.SimpleNamespace(ptr=tensor.address, owner=tensor)
        return shared

    def asnumpy(source):
        host = np.empty(source.shape, source.dtype)
        with source.device:
            emulator.copy(
                host.ctypes.data, source.data.ptr, host.nbytes, Direction.DOWNLOAD, get_current_stream().ptr
            )
        return host

    cuda = types.SimpleNamespace(
        runtime=runtime,
        driver=Driver(gpus),
        Device=CudaDevice,
        Stream=Stream,
        get_current_stream=get_current_stream,
    )
    return types.SimpleNamespace(
        cuda=cuda,
        ndarray=ndarray,
        empty=ndarray,
        asarray=asarray,
        asnumpy=asnumpy,
        from_dlpack=from_dlpack,
        get_default_memory_pool=lambda: types.SimpleNamespace(free_all_blocks=gpus.pool.clear),
    )


def install(monkeypatch, modules, count=2, memory=1 << 30):
    """Make the fakes what devir finds as CuPy and cuBLAS."""
    gpus = Gpus(count, memory)
    monkeypatch.delenv(machines.VARIABLE, raising=False)
    monkeypatch.setattr(machines, "_default", None)
    monkeypatch.setitem(modules, "cupy", fake_cupy(gpus))
    monkeypatch.setattr(
        libcuda, "library", functools.partial(fake_libcuda, gpus, modules["cupy"].cuda.driver)
    )
    monkeypatch.setattr(cublas, "library", functools.cache(lambda: fake_cublas(gpus)))
    monkeypatch.setattr(cublaslt, "library", functools.cache(lambda: fake_cublaslt(gpus)))
    for method, name, position in (("load", "code", 0), ("launch", "extents", 3)):

        def telling(self, *args, real=getattr(CupyDriver, method), name=name, position=position):  # noqa: B008
            setattr(gpus.told, name, args[position])
            return real(self, *args)

        monkeypatch.setattr(CupyDriver, method, telling)

    def kernel_node(self, kernel, geometry, pointers, extents, real=CupyDriver.kernel_node):
        node = real(self, kernel, geometry, pointers, extents)
        gpus.extents[node._contents] = extents
        return node

    monkeypatch.setattr(CupyDriver, "kernel_node", kernel_node)
    return gpus
