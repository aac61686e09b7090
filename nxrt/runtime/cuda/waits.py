"""The members of a GPU's stream that ORT calls in every run, as native functions."""

from __future__ import annotations

import ctypes
import itertools

from nxrt.abi import guard
from nxrt.jit import loader
from nxrt.jit.exclusive import exclusive
from nxrt.runtime.cuda.device import Device

_CALLS = "cuCtxPushCurrent_v2", "cuStreamSynchronize", "cuCtxPopCurrent_v2"
_SOURCE = """
define i64 @{name}_handle(ptr %this) {{
    ret i64 {stream}
}}

define ptr @{name}(ptr %this) {{
entry:
    %popped = alloca ptr
    %pushed = call i32 inttoptr (i64 {0} to ptr)(i64 {context})
    %is_current = icmp eq i32 %pushed, 0
    br i1 %is_current, label %wait, label %fail
wait:
    %waited = call i32 inttoptr (i64 {1} to ptr)(i64 {stream})
    call i32 inttoptr (i64 {2} to ptr)(ptr %popped)
    %is_done = icmp eq i32 %waited, 0
    br i1 %is_done, label %done, label %fail
fail:
    %call = phi i64 [0, %entry], [1, %wait]
    %result = phi i32 [%pushed, %entry], [%waited, %wait]
    %code = zext i32 %result to i64
    %status = call ptr inttoptr (i64 {fail} to ptr)(i64 %call, i64 %code)
    ret ptr %status
done:
    ret ptr null
}}"""

_serials = itertools.count()


def native_members(gpu: Device) -> dict[str, int]:
    """See `Gpu.stream_members`. They last for the process."""

    def fail(call: int, code: int) -> None:
        raise gpu.error(_CALLS[call], code)

    callback, name = guard.status_callback(fail, 2), f"nxrt_wait_{next(_serials)}"
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    words = {"name": name, "context": gpu.context, "stream": gpu.stream, "fail": callback.address}
    source = _SOURCE.format(*map(gpu.function_address, _CALLS), **words)
    with exclusive():
        wait = loader.load(name, loader.assemble(source))
    return {"GetHandle": loader.further_address(f"{name}_handle"), "Flush": wait}
