"""Stands in for NVIDIA's driver, under the prototypes and constants of the real cuda.h.

It is as strict as the documentation allows. Work waits in its stream until something synchronises
with it, device addresses cannot be read on the host, and each call needs the right context. A copy
touches the host's memory only when it runs, pageable or not, and a free waits for nothing.
"""

import contextlib
import ctypes
import gc
import itertools
import re
import threading
import traceback
from collections import Counter, namedtuple
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda.pathfinder import find_nvidia_header_directory

from nxrt.jit.cuda import assembler, toolkit
from nxrt.runtime.cuda import driver
from tests.cuda.mock import ptx
from tests.cuda.mock.streams import Streams

_HEADER = Path(find_nvidia_header_directory("cudart"), "cuda.h").read_text()
_CONSTANTS = {
    name: int(value, 0) for name, value in re.findall(r"\n\s+(CU\w+)\s*= (0x\w+|\d+)\b", _HEADER)
}
_SCALARS = {"int": ctypes.c_int, "unsigned": ctypes.c_uint, "size_t": ctypes.c_size_t}
_SCALARS |= dict.fromkeys(("CUdevice", "CUresult", "CUdevice_attribute"), ctypes.c_int)
_GLOBAL = 1 << 60
_FAULTS = {1: "ILLEGAL_ADDRESS", 2: "MISALIGNED_ADDRESS", 3: "LAUNCH_FAILED"}
Work = namedtuple("Work", "blocks loaded stored busiest")
"""A launch's bytes of global memory. `busiest` is the most that one thread loaded."""


class Failure(Exception):
    """Its argument is the name of a CUresult, without the prefix."""


def _require(condition, error):
    if not condition:
        raise Failure(error)


def _prototype(symbol):
    """The name in C source of an exported symbol, and its type."""
    name = symbol.removesuffix("_v2")
    renamed = re.search(rf"#define {name}\s+(?:__CUDA_API_PT\w+\()?(\w+)", _HEADER)
    assert symbol == (renamed[1] if renamed else name), f"cuda.h has no {symbol}"
    parameters = re.search(rf"CUresult CUDAAPI {name}\(([^)]*)\)", _HEADER)[1].split(",")
    kinds = (
        ctypes.c_uint64 if "*" in text else _SCALARS.get(text.split()[0], ctypes.c_uint64)
        for text in parameters
        if text != "void"
    )
    return name, ctypes.CFUNCTYPE(ctypes.c_int, *kinds)


@contextlib.contextmanager
def _without_collection():
    """A collection could free a tensor, and so call the driver from inside itself."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


@dataclass(eq=False)
class Gpu:
    capability: tuple = (9, 0)
    capacity: int = 4 << 30
    blocks: dict = field(default_factory=dict)
    streams: Streams = field(default_factory=Streams)
    is_retained: bool = False
    fault: str = ""
    """A fault in a kernel fails every later call."""

    def bytes_at(self, address, size):
        """What is in device memory now, with no wait."""
        for start, block in self.blocks.items():
            if start <= address <= start + block.size - size:
                return block[address - start :][:size]
        raise Failure("INVALID_VALUE")

    def crash(self, fault):
        self.fault = fault
        self.streams.discard()
        raise Failure(fault)

    def write_later(self, address, array, *, on_default_stream):
        """As another library would: on the default stream, or on a non-blocking one of its own."""
        stream = self.streams.default if on_default_stream else self.streams.create(False)
        to, source = self.bytes_at(address, array.nbytes), array.ravel().view(np.uint8)
        self.streams.add(stream, lambda: np.copyto(to, source))


class MockDriver:
    def __init__(self, gpus, version=13000):
        self.gpus, self.version = gpus, version
        self.calls, self.mistakes = Counter(), []
        self.failing = {}
        """The error that a function is to give."""
        self.copies = []
        """The function, size and stream of each."""
        self.work = []
        """Of each launch that has run."""
        self.objects = {}
        self.modules = []
        self._handles = itertools.count(0x7F00_0000_1000, 8)
        self._threads, self._lock = threading.local(), threading.RLock()
        self._kept = []

    def install(self):
        """Also has each cubin replaced by its PTX, once it has assembled."""
        driver.open_library = lambda: self
        releases = toolkit.releases() | {"mock": "PTX"}  # for the key of the kernel cache
        toolkit.releases = lambda: releases
        assemble = assembler.assemble

        def checked_ptx(text, capability):
            image, [entry] = assemble(text, capability), re.findall(r"\.entry (\w+)", text)
            assert image.startswith(b"\x7fELF") and f".text.{entry}\0".encode() in image
            return text.encode()

        assembler.assemble = checked_ptx
        return self

    def __getitem__(self, symbol):
        name, prototype = _prototype(symbol)

        def call(*arguments):
            try:
                with self._lock, _without_collection():
                    self.calls[name] += 1
                    _require(name not in self.failing, self.failing.get(name))
                    getattr(self, name)(*arguments)
            except Failure as failure:
                if name not in self.failing and "INVALID" in failure.args[0]:
                    self.mistakes.append(f"{name}: {failure}")
                return _CONSTANTS[f"CUDA_ERROR_{failure}"]
            except Exception:
                self.mistakes.append(traceback.format_exc())
                traceback.print_exc()
                return _CONSTANTS["CUDA_ERROR_UNKNOWN"]
            return 0

        self._kept.append(callback := prototype(call))
        function = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(callback, ctypes.c_void_p).value)
        function.__name__ = symbol
        return function

    @property
    def contexts(self):
        return vars(self._threads).setdefault("stack", [])

    @property
    def _gpu(self):
        _require(self.contexts, "INVALID_CONTEXT")
        gpu = self.contexts[-1]
        _require(not gpu.fault, gpu.fault)
        return gpu

    def _new(self, out, kind, **parts):
        handle = next(self._handles)
        self.objects[handle] = SimpleNamespace(
            kind=kind, gpu=parts.pop("gpu", None) or self._gpu, **parts
        )
        _put(out, handle)

    def _object(self, handle, kind, anywhere=False):
        item = self.objects.get(handle)
        _require(
            item and item.kind == kind and (anywhere or item.gpu is self._gpu), "INVALID_HANDLE"
        )
        return item

    def _stream(self, handle):
        return self._object(handle, "stream").stream if handle else self._gpu.streams.default

    def _enqueue(self, handle, action):
        self._gpu.streams.add(self._stream(handle), action)

    def cuInit(self, flags):
        _require(self.gpus, "NO_DEVICE")

    def cuDriverGetVersion(self, out):
        _put(out, self.version, ctypes.c_int)

    def cuGetErrorName(self, code, out):
        [name] = (x for x, value in _CONSTANTS.items() if value == code and "CUDA_ERROR" in x)
        self._kept.append(text := ctypes.create_string_buffer(name.encode()))
        _put(out, ctypes.addressof(text))

    def cuDeviceGetCount(self, out):
        _require(self.calls["cuInit"], "NOT_INITIALIZED")
        _put(out, len(self.gpus), ctypes.c_int)

    def cuDeviceGet(self, out, ordinal):
        _put(out, ordinal, ctypes.c_int)

    def cuDeviceGetName(self, out, room, device):
        (ctypes.c_char * room).from_address(out).value = b"Mock GPU %d" % device

    def cuDeviceGetPCIBusId(self, out, room, device):
        (ctypes.c_char * room).from_address(out).value = b"0000:F%d:00.0" % device

    def cuDeviceGetAttribute(self, out, attribute, device):
        names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
        values = dict(zip(map(_CONSTANTS.get, names), self.gpus[device].capability, strict=True))
        values[_CONSTANTS["CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT"]] = 4
        _put(out, values[attribute], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self.gpus[device].is_retained = True
        self._new(out, "context", gpu=self.gpus[device])

    def cuCtxPushCurrent(self, context):
        self.contexts.append(self._object(context, "context", anywhere=True).gpu)

    def cuCtxPopCurrent(self, out):
        _require(self.contexts, "INVALID_CONTEXT")
        self.contexts.pop()

    def cuCtxSynchronize(self):
        self._gpu.streams.finish()

    def cuMemAlloc(self, out, size):
        gpu = self._gpu
        _require(size, "INVALID_VALUE")
        _require(size + sum(x.size for x in gpu.blocks.values()) <= gpu.capacity, "OUT_OF_MEMORY")
        room = np.full(size + 256, 0xFF, np.uint8)
        block = room[-room.ctypes.data % 256 :][:size]
        gpu.blocks[_GLOBAL + block.ctypes.data] = block
        _put(out, _GLOBAL + block.ctypes.data)

    def cuMemFree(self, address):
        _require(self._gpu.blocks.pop(address, None) is not None, "INVALID_VALUE")

    def _on_blocks(self, stream, addresses, size, action):
        """Queues `action(*bytes)`. The memory must be allocated now, and still when it runs."""
        gpu = self._gpu
        views = [gpu.bytes_at(address, size) for address in addresses]

        def run():
            try:
                for address in addresses:
                    gpu.bytes_at(address, size)
            except Failure:
                gpu.crash("ILLEGAL_ADDRESS")
            action(*views)

        self._enqueue(stream, run)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        host = _host(source, size)
        self._on_blocks(stream, [to], size, lambda device: np.copyto(device, host))
        self.copies.append(("upload", size, stream))

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        host = _host(to, size)
        self._on_blocks(stream, [source], size, lambda device: np.copyto(host, device))
        self.copies.append(("download", size, stream))

    def cuMemcpyDtoDAsync(self, to, source, size, stream):
        self._on_blocks(stream, [to, source], size, np.copyto)
        self.copies.append(("within", size, stream))

    def cuMemsetD8Async(self, to, value, size, stream):
        self._on_blocks(stream, [to], size, lambda device: device.fill(value & 0xFF))

    def cuStreamCreate(self, out, flags):
        is_blocking = not flags & _CONSTANTS["CU_STREAM_NON_BLOCKING"]
        self._new(out, "stream", stream=self._gpu.streams.create(is_blocking))

    def cuStreamSynchronize(self, stream):
        self._stream(stream).end().reach()

    def cuModuleLoadData(self, out, image):
        text = ctypes.string_at(image).decode()
        _require(".target sm_{}{}\n".format(*self._gpu.capability) in text, "NO_BINARY_FOR_GPU")
        self.modules.append(text)
        self._new(out, "module", text=text)

    def cuModuleGetFunction(self, out, module, name):
        text = self._object(module, "module").text
        entry = re.search(rf"\.entry {ctypes.string_at(name).decode()}\(([^)]*)\)", text)
        _require(entry, "NOT_FOUND")
        kinds = re.findall(r"\.param \.(\w+)", entry[1])
        assert set(kinds) == {"u64"}
        threads = int(re.search(r"\.maxntid (\d+)", text)[1])
        self._new(out, "function", text=text, run=None, count=len(kinds), threads=threads)

    def cuLaunchKernel(self, handle, x, y, z, threads, height, depth, shared, stream, table, extra):
        function, gpu = self._object(handle, "function"), self._gpu
        _require(0 < x < 2**31 and 0 < threads <= function.threads, "INVALID_VALUE")
        assert (y, z, height, depth, shared, extra) == (1, 1, 1, 1, 0, 0)
        pointers = (ctypes.c_uint64 * function.count).from_address(table)
        words = np.array([ctypes.c_uint64.from_address(p).value for p in pointers], np.uint64)
        function.run = function.run or ptx.load(function.text)

        def run():
            spans = np.array(sorted((a, a + b.size) for a, b in gpu.blocks.items()), np.uint64)
            if fault := function.run(x, threads, words.ctypes.data, spans.ctypes.data, len(spans)):
                gpu.crash(_FAULTS[fault])
            self.work.append(Work(x, *function.run.traffic))

        self._enqueue(stream, run)


def _host(address, size):
    _require(0 < address < _GLOBAL, "INVALID_VALUE")
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)
