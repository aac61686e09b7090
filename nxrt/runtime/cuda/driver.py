"""The few functions of NVIDIA's driver that nxrt calls.

numba-cuda's own driver layer keeps one current device for each thread, and takes over a second
to import. ORT calls from threads of its own, for any GPU, and lists devices at every start.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from nxrt.errors import NxrtError
from nxrt.system.libraries import CUDA_DRIVER

OUT_OF_MEMORY, NO_DEVICE = 2, 100
PROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76

_out = _handle = c_void_p
_address = c_uint64
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuCtxPopCurrent_v2": (_out,),
    "cuCtxPushCurrent_v2": (_handle,),
    "cuCtxSynchronize": (),
    "cuDeviceGet": (_out, c_int),
    "cuDeviceGetAttribute": (_out, c_int, c_int),
    "cuDeviceGetCount": (_out,),
    "cuDeviceGetName": (_out, c_int, c_int),
    "cuDeviceGetPCIBusId": (_out, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_out, c_int),
    "cuDriverGetVersion": (_out,),
    "cuGetErrorName": (c_int, _out),
    "cuInit": (c_uint,),
    "cuLaunchKernel": (_handle, *[c_uint] * 7, _handle, c_void_p, c_void_p),
    "cuMemAlloc_v2": (_out, c_size_t),
    "cuMemFree_v2": (_address,),
    "cuMemcpyDtoDAsync_v2": (_address, _address, c_size_t, _handle),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _address, c_size_t, _handle),
    "cuMemcpyHtoDAsync_v2": (_address, c_void_p, c_size_t, _handle),
    "cuMemsetD8Async": (_address, c_ubyte, c_size_t, _handle),
    "cuModuleGetFunction": (_out, _handle, c_char_p),
    "cuModuleLoadData": (_out, c_void_p),
    "cuStreamCreate": (_out, c_uint),
    "cuStreamSynchronize": (_handle,),
}


class DriverError(NxrtError):
    def __init__(self, function: str, code: int, name: str) -> None:
        super().__init__(f"the CUDA driver's {function} failed with {name}")
        self.code = code


def open_library() -> Any:
    return ctypes.CDLL(CUDA_DRIVER)


class Driver:
    """Has each of `SIGNATURES` as a method, which raises `DriverError` for a failure."""

    def __init__(self) -> None:
        try:
            library = open_library()
            functions = {name: library[name] for name in SIGNATURES}
        except (OSError, AttributeError) as error:
            raise NxrtError(f"the NVIDIA driver is not installed ({error})") from None
        for name, function in functions.items():
            function.restype, function.argtypes = c_int, SIGNATURES[name]
            if name != "cuGetErrorName":
                function.errcheck = self._check
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} is not listed in SIGNATURES")

    def _check(self, code: int, function: Any, arguments: Any) -> None:
        if code:
            raise self.error(function.__name__, code)

    def error(self, function: str, code: int) -> DriverError:
        name = c_char_p()
        self.cuGetErrorName(code, ctypes.byref(name))
        return DriverError(function, code, (name.value or b"error %d" % code).decode())


def number_from(function: Any, *arguments: object) -> int:
    """Calls a function whose first parameter receives a handle, an address or a count."""
    result = c_uint64()  # An `int` fills its low half.
    function(ctypes.byref(result), *arguments)
    return result.value


def text_from(function: Any, device: int) -> str:
    text = ctypes.create_string_buffer(256)
    function(text, len(text), device)
    return text.value.decode(errors="replace")
