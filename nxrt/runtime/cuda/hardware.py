"""A real GPU. It works in the driver's primary context, which PyTorch and CuPy use too."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator

from nxrt import geometry
from nxrt.abi.gpu.backend import Direction
from nxrt.abi.gpu.pool import Pool
from nxrt.errors import NxrtError
from nxrt.jit.cuda import cache, toolkit
from nxrt.program import Kernel
from nxrt.runtime.cuda import driver
from nxrt.runtime.cuda.driver import Driver, DriverError, number_from, text_from

_OLDEST_CAPABILITY = 7, 5


def find_hardware() -> tuple[HardwareDevice, ...]:
    """At least one GPU, or an error that says what is missing. No context is created yet."""
    api = Driver()
    toolkit.require_driver(*divmod(number_from(api.cuDriverGetVersion) // 10, 100))
    try:
        api.cuInit(0)
        count = number_from(api.cuDeviceGetCount)
    except DriverError as error:
        if error.code != driver.NO_DEVICE:
            raise
        count = 0
    found = [HardwareDevice(api, ordinal) for ordinal in range(count)]
    if not found:
        raise NxrtError("the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    usable = tuple(device for device in found if device.capability >= _OLDEST_CAPABILITY)
    if not usable:
        oldest = ".".join(map(str, _OLDEST_CAPABILITY))
        raise NxrtError(f"{found[0].name} is too old: nxrt needs compute capability {oldest}")
    return usable


class HardwareDevice:
    is_simulated = False

    def __init__(self, api: Driver, ordinal: int) -> None:
        self._api, self.ordinal = api, ordinal
        self._device = device = number_from(api.cuDeviceGet, ordinal)
        self._process = os.getpid()
        self.name = text_from(api.cuDeviceGetName, device)
        self.bus_id = text_from(api.cuDeviceGetPCIBusId, device)
        self.capability = (
            number_from(api.cuDeviceGetAttribute, driver.CAPABILITY_MAJOR, device),
            number_from(api.cuDeviceGetAttribute, driver.CAPABILITY_MINOR, device),
        )
        processors = number_from(api.cuDeviceGetAttribute, driver.PROCESSOR_COUNT, device)
        self.geometry = geometry.of_hardware(processors)
        self.memory = Pool(self._allocate, self._free)
        self._functions: dict[str, int] = {}
        self._copiers = {
            "upload": api.cuMemcpyHtoDAsync_v2,
            "download": api.cuMemcpyDtoHAsync_v2,
            "within": api.cuMemcpyDtoDAsync_v2,
        }

    @functools.cached_property
    def context(self) -> int:
        return number_from(self._api.cuDevicePrimaryCtxRetain, self._device)

    @contextlib.contextmanager
    def _current(self) -> Iterator[Driver]:
        """Leaves the calling thread's own context as it was."""
        if os.getpid() != self._process:
            raise _forked()
        self._api.cuCtxPushCurrent_v2(self.context)
        try:
            yield self._api
        finally:
            number_from(self._api.cuCtxPopCurrent_v2)

    def _free(self, address: int) -> None:
        """This fails only in a context that is lost, and all that was in it is gone anyway."""
        with contextlib.suppress(NxrtError), self._current() as api:
            api.cuCtxSynchronize()  # Work in flight may still use the block.
            api.cuMemFree_v2(address)

    def _allocate(self, size: int) -> int:
        try:
            with self._current() as api:
                return number_from(api.cuMemAlloc_v2, size)
        except DriverError as error:
            if error.code != driver.OUT_OF_MEMORY:
                raise
            return 0

    def copy(self, direction: Direction, to: int, source: int, size: int, stream: int) -> None:
        with self._current():
            self._copiers[direction](to, source, size, stream)

    @functools.cached_property
    def stream(self) -> int:
        """A blocking stream, in order with the default one. Threads that race get the same."""
        with self._current() as api:
            return int(vars(self).setdefault("stream", number_from(api.cuStreamCreate, 0)))

    def synchronize(self, stream: int) -> None:
        with self._current() as api:
            api.cuStreamSynchronize(stream)

    def synchronize_device(self) -> None:
        with self._current() as api:
            api.cuCtxSynchronize()

    @functools.cached_property
    def stream_members(self) -> dict[str, int]:
        from nxrt.runtime.cuda.waits import native_members

        return native_members(self)

    def load(self, kernel: Kernel | str) -> int:
        symbol = kernel if isinstance(kernel, str) else cache.obtain(kernel, self.capability)
        if symbol not in self._functions:
            with self._current() as api:
                module = number_from(api.cuModuleLoadData, cache.images[symbol])
                entry = cache.entry_in(symbol).encode()
                self._functions[symbol] = number_from(api.cuModuleGetFunction, module, entry)
        return self._functions[symbol]

    def function_address(self, name: str) -> int:
        return ctypes.cast(getattr(self._api, name), ctypes.c_void_p).value or 0

    def error(self, function: str, code: int) -> Exception:
        return self._api.error(function, code) if os.getpid() == self._process else _forked()


def _forked() -> NxrtError:
    return NxrtError("CUDA cannot be used after a fork: start the process with 'spawn'")
