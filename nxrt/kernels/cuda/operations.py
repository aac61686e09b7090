"""What CUDA kernels call: the CPU's elementwise operations, and index arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from nxrt.dtypes import DType
from nxrt.kernels import math as vector_math
from nxrt.kernels.cuda import nvvm
from nxrt.kernels.cuda.tracing import IS_SIMULATED, Traced, inlined, on_device
from nxrt.kernels.dsl import arithmetic
from nxrt.kernels.dsl.values import Value, where

_SHUFFLE_REACH = 0 if IS_SIMULATED else 32
"""The simulator has no shuffles: all its exchanges go through shared memory."""


def quotient(count: Value, size: Value, reciprocal: Value | None = None) -> Value:
    """`count // size` for natural numbers. A GPU has no instruction to divide them.

    `reciprocal` is `(2**63 - 1) // size`. The estimate that it gives is at most 1 too small.
    """
    if reciprocal is None:
        return (count.to(DType.uint64) // size.to(DType.uint64)).to(DType.int64)
    estimate = arithmetic.high_product(count << 1, reciprocal)
    return where(count - estimate * size >= size, estimate + 1, estimate)


def _as_word(x: Value) -> Value:
    return (x.bits(x.dtype.unsigned) if x.dtype.is_float else x).to(DType.uint64)


def _from_word(word: Value, like: Value) -> Value:
    dtype = like.dtype
    return word.to(dtype.unsigned).bits(dtype) if dtype.is_float else word.to(dtype)


def _shuffle(x: Value, distance: Value) -> Value:
    word = _as_word(x)
    result = nvvm.shuffle_word(word.to(DType.uint32), distance).to(DType.uint64)
    if x.dtype.itemsize == 8:
        result |= nvvm.shuffle_word((word >> 32).to(DType.uint32), distance).to(DType.uint64) << 32
    return _from_word(result, x)


as_word, from_word, shuffle = map(on_device, (_as_word, _from_word, _shuffle))


@inlined
def exchange(slots: Any, value: Any, distance: int) -> Any:
    """A butterfly shuffle with thread `thread ^ distance`. `slots`: a shared uint64 a thread."""
    if distance < _SHUFFLE_REACH:
        return shuffle(value, distance)
    slots[cuda.threadIdx.x] = as_word(value)
    cuda.syncthreads()
    other = from_word(slots[cuda.threadIdx.x ^ distance], value)
    cuda.syncthreads()
    return other


@inlined
def thread_among(threads: int) -> int:
    """`threadIdx.x`, masked so that the compiler drops Python's checks for negative indices."""
    return cuda.threadIdx.x & (threads - 1)


@inlined
def corner(rows: int, columns: int, height: int, width: int) -> tuple[int, int, int]:
    """The batch, first row and first column of this block's piece of the result."""
    across, down = (columns + width - 1) // width, (rows + height - 1) // height
    rest = _divide_blocks(cuda.blockIdx.x, across)
    batch = _divide_blocks(rest, down)
    return batch, (rest - batch * down) * height, (cuda.blockIdx.x - rest * across) * width


@inlined
def _divide_blocks(count: int, size: int) -> Any:
    """A 32-bit division: a grid has under 2^31 blocks, and a 64-bit one would be a call."""
    return np.int64(np.uint32(count) // np.uint32(size))


_OWN: dict[str, Traced] = {"quotient": quotient}
if not IS_SIMULATED:
    _OWN |= {"widen_float16": nvvm.widen_float16, "narrow_float16": nvvm.narrow_float16}


def find(name: str) -> Any:
    """The function that generated code means by `name`, or None."""
    if name == "exchange":
        return exchange
    if name in _OWN:
        return on_device(_OWN[name])
    if name in vector_math.__all__:
        return on_device(getattr(vector_math, name))
    function: Any = getattr(arithmetic, name, None)
    is_own = getattr(function, "__module__", None) == arithmetic.__name__
    return on_device(function) if is_own else None
