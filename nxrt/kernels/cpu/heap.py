"""Scratch memory that is too large for a thread's stack."""

from __future__ import annotations

from llvmlite import ir
from numba.core import cgutils

from nxrt.dtypes import DType
from nxrt.kernels.lanewise import lanewise
from nxrt.kernels.native import pointer_to
from nxrt.kernels.values import Pointer, Value

_WORD = ir.IntType(64)
_LINE = 64


def _libc(name: str, argument: Value) -> Value:
    builder = argument.builder
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_WORD, [_WORD]), name)
    return argument.holding(builder.call(function, [argument.llvm]))


@lanewise
def allocate(like: Pointer, count: Value) -> tuple[Pointer, Value]:
    """Room for `count` elements on a cache line, and the handle to release: 0 if there is none.

    Each thread has an arena of its own, so a task mostly gets memory that is in its cache.
    """
    handle = _libc("malloc", count.to(DType.int64) * like.dtype.itemsize + _LINE)
    return pointer_to((handle + _LINE - 1) & -_LINE, like.dtype), handle


@lanewise
def release(handle: Value) -> None:
    _libc("free", handle)
