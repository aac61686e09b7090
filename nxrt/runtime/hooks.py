"""The few native functions besides the executor: `OnRunStart`, `OnRunEnd` and an atomic exchange.

They are built without Numba, which a compiled model must not need, and for this process only.

ORT tests `RunOptions.terminate` only between nodes, and has no getter for it. But one word of a
kernel context points to its run's flag, and the executor finds that word by comparing addresses:

    OnRunStart(options):  latest = options + the flag's offset, which `abi/fields.py` finds
    Compute(context):     if no index is known: index = the i with context[i] == latest
                          poll *context[index] if an index is known
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import weakref
from collections.abc import Callable

from nxrt.abi import api, fields, guard
from nxrt.abi.structs import Struct
from nxrt.bytecode import Watch
from nxrt.jit import loader
from nxrt.jit.exclusive import exclusive

_SHRINKAGE_KEY = "memory.enable_memory_arena_shrinkage"
_SOURCE = """
@key = private constant [{key_size} x i8] c"{key}\\00"

define ptr @nxrt_on_run_start(ptr %provider, ptr %options) {{
    %flag = getelementptr i8, ptr %options, i64 {flag_offset}
    store atomic ptr %flag, ptr inttoptr (i64 {latest_flag} to ptr) monotonic, align 8
    ret ptr null
}}

define ptr @nxrt_on_run_end(ptr %provider, ptr %options) {{
    %devices = call ptr inttoptr (i64 {get_entry} to ptr)(ptr %options, ptr @key)
    %is_unset = icmp eq ptr %devices, null
    br i1 %is_unset, label %done, label %shrink
shrink:
    %status = call ptr inttoptr (i64 {shrink} to ptr)(ptr %provider, ptr %devices)
    ret ptr %status
done:
    ret ptr null
}}

define i64 @nxrt_exchange(ptr %word, i64 %value) {{
    %old = atomicrmw xchg ptr %word, i64 %value seq_cst
    fence seq_cst
    ret i64 %old
}}"""

_Exchange = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)
_watch = (ctypes.c_int64 * len(Watch))()
WATCH_ADDRESS = ctypes.addressof(_watch)
_shrinkers: dict[int, weakref.WeakMethod[Callable[[], None]]] = {}
"""By the address of a session's `OrtEp`."""


def _shrink(provider: int, devices: int) -> None:
    shrinker = _shrinkers.get(provider)
    if shrinker and b"cpu" in ctypes.string_at(devices) and (release := shrinker()):
        release()


@functools.cache
def _create() -> dict[str, int]:
    """The address of each function. That of `OnRunStart` is 0 if the flag cannot be found."""
    with fields.fresh("RunOptions") as options:
        offset = fields.offset_of(options, api.ort.RunOptionsSetTerminate, ctypes.c_uint8, 0, 1)
    if offset is None:
        message = "in this release of ORT, RunOptions.terminate cannot stop a partition of nxrt's"
        logging.getLogger("nxrt").warning(message)
    shrink = guard.status_callback(_shrink, 2)
    # Daemon threads may go on running while Python clears this module.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((shrink, _watch)))
    source = _SOURCE.format(
        key=_SHRINKAGE_KEY,
        key_size=len(_SHRINKAGE_KEY) + 1,
        flag_offset=offset or 0,
        latest_flag=WATCH_ADDRESS + 8 * Watch.LATEST_FLAG,
        get_entry=api.function_address("GetRunConfigEntry"),
        shrink=shrink.address,
    )
    start = loader.load("nxrt_on_run_start", loader.assemble(source))
    end, swap = map(loader.further_address, ("nxrt_on_run_end", "nxrt_exchange"))
    return {"OnRunStart": 0 if offset is None else start, "OnRunEnd": end, "exchange": swap}


def _address(name: str) -> int:
    with contextlib.nullcontext() if _create.cache_info().currsize else exclusive():
        return _create()[name]


def exchange(address: int, value: int) -> int:
    """An atomic exchange with a full memory barrier, for a word that native runs read."""
    return int(_Exchange(_address("exchange"))(address, value))


def install(ep: Struct, release_memory: Callable[[], None] | None) -> None:
    """Sets the run hooks of an `OrtEp`. `release_memory` is a bound method, held weakly."""
    for member in "OnRunStart", "OnRunEnd":
        ep.set(member, _address(member))
    if release_memory is None:
        return
    address = ep.address
    if address not in _shrinkers:
        weakref.finalize(ep, _shrinkers.pop, address).atexit = False
    _shrinkers[address] = weakref.WeakMethod(release_memory)
