"""A GPU on numba-cuda's simulator, which runs each CUDA thread as a Python thread.

Its addresses are unreadable on the host, its fresh memory holds NaNs, and a kernel that touches
anything but a live block fails. So a missed copy shows, as it would on hardware.
The executor runs as on hardware too, with callbacks in place of the driver's functions.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from nxrt.abi import guard
from nxrt.abi.api import read_words, write_word
from nxrt.abi.gpu.backend import Direction
from nxrt.abi.gpu.pool import Pool
from nxrt.dtypes import Array, DType
from nxrt.errors import NxrtError
from nxrt.geometry import SIMULATED
from nxrt.jit.cuda import toolkit
from nxrt.program import Kernel
from nxrt.runtime.cuda import driver
from nxrt.system.memory import reserve_addresses

CAPACITY = 1 << 30
_FAILED = 999
"""The driver's `CUDA_ERROR_UNKNOWN`."""
_SWITCH_SECONDS = 1e-5
"""The simulator polls its threads, and would hold up each barrier for Python's usual 5 ms."""


class _Memory:
    def __init__(self) -> None:
        self._blocks: dict[int, tuple[Array, object]] = {}

    def allocate(self, size: int) -> int:
        if size + sum(content.size for content, _ in list(self._blocks.values())) > CAPACITY:
            return 0
        # The mapping only reserves the addresses. The extra byte keeps neighbours apart.
        reserved = reserve_addresses(size + 1)
        address: int = np.frombuffer(reserved, np.uint8).ctypes.data
        self._blocks[address] = np.full(size, 0xFF, np.uint8), reserved
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def find(self, address: int, size: int) -> tuple[Array, int]:
        """The block that holds these bytes, and where they start in it."""
        for start, (content, _) in list(self._blocks.items()):
            if start <= address <= start + content.size - size:
                return content, address - start
        raise NxrtError(f"{address:#x} is not in the simulated GPU's memory")

    def host_address(self, address: int, size: int) -> int:
        content, offset = self.find(address, size)
        return int(content.ctypes.data + offset)


class _Pointer:
    """Kernels index it like a C pointer, but only within the block that it points into."""

    def __init__(self, memory: _Memory, address: int, dtype: DType) -> None:
        self._memory, self._address, self._kind = memory, address, dtype.storage

    @functools.cached_property
    def _block(self) -> tuple[Array, int]:
        content, offset = self._memory.find(self._address, 0)
        return content[: content.size - content.size % self._kind.itemsize].view(self._kind), offset

    def _element(self, index: int) -> Array:
        elements, offset = self._block
        position = offset // self._kind.itemsize + int(index)
        if not 0 <= position < elements.size:
            raise IndexError(f"a kernel touched element {position} of a block of {elements.size}")
        return elements[position : position + 1]

    def __getitem__(self, index: int) -> Any:
        return self._element(index)[0]

    def __setitem__(self, index: int, value: Any) -> None:
        self._element(index)[0] = value


class SimulatedDevice:
    """It is synchronous, so there is never anything to wait for."""

    ordinal, name, bus_id = 0, "numba-cuda simulator", ""
    is_simulated = True
    geometry = SIMULATED
    capability = None
    context = stream = 1

    def __init__(self) -> None:
        self._memory = _Memory()
        self.memory = Pool(self._memory.allocate, self._memory.free)
        self._one_kernel, self._failure = threading.Lock(), threading.local()
        self._loaded: dict[Kernel, tuple[Any, Kernel]] = {}
        self._by_handle: dict[int, tuple[Any, Kernel]] = {}

    def copy(self, direction: Direction, to: int, source: int, size: int, stream: int) -> None:
        if direction != "download":
            to = self._memory.host_address(to, size)
        if direction != "upload":
            source = self._memory.host_address(source, size)
        ctypes.memmove(to, source, size)

    def synchronize(self, stream: int = 0) -> None:
        pass

    synchronize_device = synchronize

    @functools.cached_property
    def stream_members(self) -> dict[str, int]:
        from nxrt.runtime.cuda.waits import native_members

        return native_members(self)

    def load(self, kernel: Kernel | str) -> int:
        toolkit.require_core()
        from nxrt.kernels.cuda import build

        assert isinstance(kernel, Kernel)
        loaded = self._loaded.setdefault(kernel, (build.simulated(kernel), kernel))
        self._by_handle[id(loaded)] = loaded
        return id(loaded)

    def function_address(self, name: str) -> int:
        return self._callbacks[name].address

    def error(self, function: str, code: int) -> Exception:
        error: Exception = vars(self._failure).pop("error")
        return error

    @functools.cached_property
    def _callbacks(self) -> dict[str, guard.Callback]:
        """The driver's functions that the executor calls. Only `cuMemAlloc` gives a code."""
        functions: dict[str, Callable[..., int | None]] = {
            "cuCtxPushCurrent_v2": lambda context: None,
            "cuCtxPopCurrent_v2": lambda context: None,
            "cuLaunchKernel": self._launch,
            "cuMemAlloc_v2": self._allocate,
            "cuMemFree_v2": self._memory.free,
            "cuMemcpyDtoDAsync_v2": functools.partial(self.copy, "within"),
            "cuMemcpyDtoHAsync_v2": functools.partial(self.copy, "download"),
            "cuMemsetD8Async": self._fill,
            "cuStreamSynchronize": self.synchronize,
        }
        made = {name: self._callback(name, function) for name, function in functions.items()}
        first: dict[str, guard.Callback] = vars(self).setdefault("_callbacks", made)
        return first

    def _callback(self, name: str, function: Callable[..., int | None]) -> guard.Callback:
        def call(*words: int) -> int:
            try:
                return function(*words) or 0
            except Exception as error:
                self._failure.error = error
                return _FAILED

        signature = f"int({', '.join(['ptr'] * len(driver.SIGNATURES[name]))})"
        return guard.guarded(signature, call)

    def _allocate(self, result: int, size: int) -> int:
        write_word(result, address := self._memory.allocate(size))
        return 0 if address else driver.OUT_OF_MEMORY

    def _fill(self, address: int, value: int, size: int, stream: int) -> None:
        ctypes.memset(self._memory.host_address(address, size), value, size)

    def _launch(self, handle: int, blocks: int, *rest: int) -> None:
        (function, kernel), parameters = self._by_handle[handle], rest[-2]
        places = read_words(parameters, len(kernel.parameters))
        words = (ctypes.c_int64.from_address(place).value for place in places)
        arguments = kernel.args._make(
            word if kind is None else _Pointer(self._memory, word, kind)
            for kind, word in zip(kernel.parameters, words, strict=True)
        )
        with self._one_kernel:
            usual = sys.getswitchinterval()
            sys.setswitchinterval(_SWITCH_SECONDS)
            try:
                function[blocks, self.geometry.threads](arguments)
            finally:
                sys.setswitchinterval(usual)
