"""Scratch memory for kernels. Little of it may be on the stack: a thread can have only 128 KiB."""

from __future__ import annotations

import weakref
from typing import Any

from llvmlite import ir

from nxrt import numba_private
from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import on_stack
from nxrt.kernels.dsl.native import pointer_to
from nxrt.kernels.dsl.values import Pointer, Value, Variable, when
from nxrt.target import SCRATCH_KEY_SYMBOL

_WORD = ir.IntType(64)
_LINE = 64
_MOST_ON_STACK = 4 << 10
_BLOCK_BYTES = 1 << 20
"""A thread's block, of which only the pages that kernels touch become resident."""

_taken: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""How many bytes of the block each function that is being traced has used."""


def _libc(name: str, *arguments: Value) -> Value:
    builder, signature = arguments[0].builder, ir.FunctionType(_WORD, [_WORD] * len(arguments))
    function = numba_private.declare_function(builder.module, signature, name)
    return arguments[0].holding(builder.call(function, [x.llvm for x in arguments]))


def _on_line(address: Value) -> Value:
    return (address + _LINE - 1) & -_LINE


def _key(builder: Any) -> Value:
    """Read through a pointer of the kernel's own: on Windows, code reaches only 2 GiB far."""
    module, name = builder.module, f"{SCRATCH_KEY_SYMBOL}_address"
    if (pointer := module.globals.get(name)) is None:
        pointer = ir.GlobalVariable(module, _WORD.as_pointer(), name)
        pointer.initializer = ir.GlobalVariable(module, _WORD, SCRATCH_KEY_SYMBOL)
        pointer.linkage, pointer.storage_class = "internal", "externally_initialized"  # Not folded.
    return Value(builder, builder.load(builder.load(pointer)), DType.int64)


def _thread_block(builder: Any) -> Value:
    """This thread's block. The first use allocates it, and the thread's exit frees it."""
    key = _key(builder)
    block = Variable(_libc("pthread_getspecific", key))
    with when(block.value == 0, likely=False):
        block.value = _libc("malloc", key.constant(_BLOCK_BYTES + _LINE))
        refused = _libc("pthread_setspecific", key, block.value).to(DType.int32) != 0
        with when(refused | (block.value == 0)):
            release(block.value)
            numba_private.return_exception(builder)  # The kernel's entry turns it into -1.
    return _on_line(block.value)


@lanewise
def scratch(like: Pointer, count: int) -> Pointer:
    """`count` elements of the type of `like`, aligned to a cache line, until the kernel returns.

    Large ones share the thread's block, so a kernel that takes one must call no other that does.
    """
    size, function = -(-count * like.dtype.itemsize // _LINE) * _LINE, like.builder.function
    if size <= _MOST_ON_STACK:
        return on_stack(like, count)
    offset = _taken.get(function, 0)
    _taken[function] = offset + size
    assert offset + size <= _BLOCK_BYTES
    return pointer_to(_thread_block(like.builder) + offset, like.dtype)


@lanewise
def allocate(like: Pointer, count: Value) -> tuple[Pointer, Value]:
    """`malloc` for `count` elements: gives an aligned pointer, and a handle that is 0 on failure.

    libc has an arena for each thread, so a task mostly gets memory that is in its cache.
    """
    handle = _libc("malloc", count.to(DType.int64) * like.dtype.itemsize + _LINE)
    return pointer_to(_on_line(handle), like.dtype), handle


@lanewise
def release(handle: Value) -> None:
    _libc("free", handle)
