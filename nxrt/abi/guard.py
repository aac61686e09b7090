"""The guard around every call from ORT into Python.

An exception that leaves a ctypes callback hands ORT a garbage status, which ends the process.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import itertools
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from nxrt.abi import api
from nxrt.abi.api import C_TYPES, StatusError, create_status, encode_message, split_signature
from nxrt.abi.generated import OrtErrorCode
from nxrt.abi.interrupts import (
    check_signals_when_ort_fails,
    lazy_calls,
    postponed,
    without_entry_check,
)
from nxrt.errors import NxrtError
from nxrt.system.threads import call_parking_at_exit

# Callbacks see every pointer as an int, NULL included.
_CALLBACK_TYPES = C_TYPES | dict.fromkeys(("ptr", "str", "status"), ctypes.c_size_t)
_FRAMES_SHOWN = 8
_MESSAGE_BYTES = 2000
"""ORT cuts a longer message at its end, where the cause is, and even inside a character."""
_INTERRUPTED = b"nxrt was interrupted"
_EXHAUSTED = b"nxrt reached Python's recursion limit, or ran out of memory"
_IGNORED = "nxrt failed while a session was created, so ORT may run the model without it: %s"


class Callback:
    """A native function that calls Python. Its address is valid while this object lives."""

    def __init__(self, signature: str, target: Callable[..., Any]) -> None:
        result, parameters = split_signature(signature)
        result_type = ctypes.c_void_p if result == "status" else _CALLBACK_TYPES[result]
        prototype = ctypes.CFUNCTYPE(result_type, *map(_CALLBACK_TYPES.__getitem__, parameters))
        self._native = prototype(target)
        # ctypes.cast would tie the callback into a cycle, and so keep what `target` holds.
        self.address: int = ctypes.c_size_t.from_address(ctypes.addressof(self._native)).value


def status_callback(function: Callable[..., object], argument_count: int) -> Callback:
    """A native `OrtStatus* (...)` over pointer-sized ints. It gives NULL if `function` returns."""
    return guarded(f"status({', '.join(['ptr'] * argument_count)})", function)


def constant(signature: str, value: int) -> Callback:
    """A getter that always returns `value`. It runs no bytecode, so it cannot raise."""
    return Callback(signature, functools.partial(next, itertools.repeat(value)))


def guarded(
    signature: str,
    function: Callable[..., object],
    *,
    must_finish: bool = False,
    may_be_ignored: bool = False,
) -> Callback:
    """Wraps a function whose native form returns an `OrtStatus`, nothing, or its own result.

    An exception becomes a status, or else is printed and gives 0. So does Ctrl-C, which is raised
    again once ORT has returned. With `must_finish`, Ctrl-C starts the function again instead: it
    must be short and repeatable. With `may_be_ignored`, ORT may answer the status by going on
    without nxrt, so the cause is logged too.
    """
    function, kind = api.staying_with_copy(function), split_signature(signature)[0]
    returns_status, returns_result = kind == "status", kind not in ("status", "void")

    def failure(message: bytes, code: int = OrtErrorCode.ORT_FAIL) -> Iterator[int | None]:
        if not returns_status:
            return itertools.repeat(0 if returns_result else None)
        # ORT_EP_FAIL would make ORT's Python layer move the session to the CPU provider for good.
        return lazy_calls(create_status, int(code), message)

    def recover(error: BaseException, arguments: tuple[int, ...]) -> Iterator[tuple[Any, Any]]:
        """An iterator whose one step gives the callback's result, and postpones any interrupt."""
        check_signals_when_ort_fails()
        if isinstance(error, Exception):
            if not returns_status:
                traceback.print_exception(error)
            if may_be_ignored:
                logging.getLogger("nxrt").warning(_IGNORED, describe(error))
            code = error.code if isinstance(error, StatusError) else OrtErrorCode.ORT_FAIL
            status = failure(encode_message(shortened(describe(error))), code)
            return zip(status, [None], strict=False)
        if must_finish:
            answer = function(*arguments)
            return zip([answer if returns_result else None], postponed(error), strict=False)
        return zip(failure(_INTERRUPTED), postponed(error), strict=False)

    # Ready beforehand, for a second Ctrl-C that arrives during `recover`.
    last_resort = zip(failure(_INTERRUPTED), lazy_calls(_thread.interrupt_main), strict=False)
    # And for a `recover` that itself runs out of stack or memory, which is no Ctrl-C.
    exhausted = failure(_EXHAUSTED)

    @without_entry_check
    def entry(*arguments: int) -> Any:
        try:
            try:
                answer = call_parking_at_exit(function, arguments)
                return answer if returns_result else None
            except BaseException as error:
                ending = recover(error, arguments)
            # A call to `next` would end in a check for signals, and raise what it had postponed.
            for result, _ in ending:
                return result
        except (RecursionError, MemoryError):
            for result in exhausted:
                return result
        except BaseException:
            pass  # Freeing its frames may run finalizers, which would swallow a postponed Ctrl-C.
        for result, _ in last_resort:
            return result
        return None

    return Callback(signature, entry)


def require_stack(frames: int = 50) -> None:
    """Raises RecursionError now, for no guard can catch the one at a callback's very entry."""
    if frames:
        require_stack(frames - 1)


def describe(error: Exception) -> str:
    """The text for ORT: an NxrtError's message, or a traceback for any other, which is a bug."""
    if isinstance(error, NxrtError):
        return str(error)
    # Shortening keeps both ends of this: the cause, and the innermost frames.
    cause = shortened("".join(traceback.format_exception_only(error)), _MESSAGE_BYTES * 2 // 5)
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-_FRAMES_SHOWN)).rstrip()
    return f"internal error in nxrt: {cause}Traceback (most recent call last):\n{frames}"


def shortened(message: str, limit: int = _MESSAGE_BYTES) -> str:
    """Leaves out the middle of a message that takes over `limit` bytes."""
    text, kept = encode_message(message), limit // 2 - 4
    if len(text) <= limit:
        return message
    return (text[:kept] + b" [...] " + text[-kept:]).decode(errors="ignore")
