"""The memory of a GPU that a session holds: its weights, and the workspaces of its runs."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import blake3
import numpy as np

from nxrt.dtypes import Array
from nxrt.epcontext.archive import bytes_of
from nxrt.runtime.cuda.device import Device
from nxrt.runtime.slots import RunSlots


class NoRoom(Exception):
    """Its argument is a number of bytes."""


def _release(gpu: Device, uploads: dict[bytes, int]) -> None:
    for address in uploads.values():
        gpu.memory.free(address)
    gpu.memory.trim()


class SessionMemory:
    def __init__(self, gpu: Device) -> None:
        self.gpu = gpu
        self.slots = RunSlots(free=lambda address, capacity: gpu.memory.give_back(address))
        gpu.memory.caches[id(self.slots)] = self.slots
        self._uploads: dict[bytes, int] = {}
        """The address of each weight, by a hash of its bytes: the host does not keep those."""
        self._lock = threading.Lock()
        weakref.finalize(self, _release, gpu, self._uploads).atexit = False

    def upload(self, weight: Array) -> int:
        """The weight's address on the GPU. It is copied there unless an equal one has been."""
        if not weight.size:
            return 0
        assert weight.flags.c_contiguous
        key, gpu = blake3.blake3(bytes_of(weight)).digest(), self.gpu
        with self._lock:
            if key not in self._uploads:
                if not (address := gpu.memory.reserve(weight.nbytes)):
                    raise NoRoom(weight.nbytes)
                try:
                    gpu.copy("upload", address, weight.ctypes.data, weight.nbytes, 0)
                    gpu.synchronize(0)
                except BaseException:
                    gpu.memory.free(address)
                    raise
                self._uploads[key] = address
            return self._uploads[key]

    def download(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        try:
            self.gpu.copy("download", array.ctypes.data, address, array.nbytes, 0)
        finally:
            self.gpu.synchronize(0)
        return array

    def reader_of(
        self, uploaded: dict[tuple[int, int], int], array: Array
    ) -> Callable[[], Array] | None:
        """`uploaded` has addresses on the GPU, by the `extent` of their arrays on the host."""
        address = uploaded.get(extent(array)) if array.flags.c_contiguous else None
        if not address:
            return None
        return functools.partial(self.download, address, array.shape, array.dtype)


def extent(array: Array) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes
