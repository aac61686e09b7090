"""Reads a kernel's context and its tensors, without touching their elements."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from nxrt.abi.api import ort
from nxrt.abi.getters import result_of
from nxrt.errors import NxrtError


def stream_of(context: int) -> int:
    """The driver's handle of the kernel's stream, or 0 if ORT runs it without one."""
    return result_of(ort.KernelContext_GetGPUComputeStream, context)


def input_of(context: int, position: int) -> int:
    return result_of(ort.KernelContext_GetInput, context, position)


def new_output(context: int, position: int, shape: Sequence[int]) -> int:
    sizes = (ctypes.c_int64 * len(shape))(*shape)
    return result_of(ort.KernelContext_GetOutput, context, position, sizes, len(shape))


def byte_size(tensor: int) -> int:
    return result_of(ort.GetTensorSizeInBytes, tensor)


def data_address(tensor: int) -> int:
    address = result_of(ort.GetTensorMutableData, tensor)
    # ORT makes a tensor around whatever an allocator gives it.
    if not address and (size := byte_size(tensor)):
        raise NxrtError(f"cannot allocate {size:,} bytes of GPU memory")
    return address
