"""Lets a native loop see `RunOptions.terminate`, which ORT itself tests only between nodes.

ORT shows a run's options to `OnRunStart` and `OnRunEnd` alone, and has no getter for the flag. So
those two keep the options' address in thread-specific storage, where the loop finds it, and the
flag's place is found by setting it once. A loop on a thread of ORT's parallel executor sees none.
"""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from nxrt.abi.api import ort
from nxrt.runtime import loader
from nxrt.runtime.exclusive import exclusive
from nxrt.runtime.slots import libc_address

_SEARCHED_BYTES = 48
"""The flag follows two ints and a C++ string, and more members follow it."""
_HOOK = """
define ptr @{name}(ptr %provider, ptr %options) {{
    call i32 inttoptr (i64 {function} to ptr)(i32 {key}, ptr {value})
    ret ptr null
}}"""


@dataclass(frozen=True)
class Watch:
    key: int
    offset: int
    hooks: dict[str, int]
    """Native functions for the members of `OrtEp`."""


def _flag_offset() -> int | None:
    options = ctypes.c_size_t()
    ort.CreateRunOptions(ctypes.byref(options))
    try:
        before = ctypes.string_at(options.value, _SEARCHED_BYTES)
        ort.RunOptionsSetTerminate(options.value)
        after = ctypes.string_at(options.value, _SEARCHED_BYTES)
    finally:
        ort.ReleaseRunOptions(options.value)
    changed = [i for i in range(_SEARCHED_BYTES) if before[i] != after[i]]
    return changed[0] if [(before[i], after[i]) for i in changed] == [(0, 1)] else None


def _hook(member: str, key: int, value: str) -> int:
    """Built without Numba, which a compiled model must not need, and for this process only."""
    name = f"nxrt_{member}"
    text = _HOOK.format(
        name=name, function=libc_address("pthread_setspecific"), key=key, value=value
    )
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(reloc="pic")
    module = llvm.parse_assembly(text, llvm.create_context())
    return loader.load(name, machine.emit_object(module))


@functools.cache
def _create() -> Watch | None:
    offset, key = _flag_offset(), ctypes.c_uint()
    if not offset or ctypes.CDLL(None).pthread_key_create(ctypes.byref(key), None):
        return None
    values = {"OnRunStart": "%options", "OnRunEnd": "null"}
    return Watch(key.value, offset, {name: _hook(name, key.value, values[name]) for name in values})


def watch() -> Watch | None:
    """None if this ORT keeps the flag where we cannot find it."""
    with exclusive():
        return _create()
