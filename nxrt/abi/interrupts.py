"""Carries Ctrl-C from a callback, through ORT's C++ frames, to the Python code that called ORT.

CPython runs signal handlers and raises asynchronous exceptions at three kinds of instruction: a
function's entry, the end of a call and a backward jump. Stepping an iterator that is written in C
is none of them, so the iterators here let a callback act without being interrupted again.
"""

from __future__ import annotations

import _thread
import ctypes
import itertools
import opcode
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_RESUME_AFTER_YIELD_FROM = 2
_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def without_entry_check(function: Function) -> Function:
    """Keeps CPython from raising a pending KeyboardInterrupt before the function's `try` begins.

    A function opens with RESUME, which checks for signals unless it follows a `yield from`.
    """
    code = bytearray(function.__code__.co_code)
    code[2 * code[::2].index(opcode.opmap["RESUME"]) + 1] = _RESUME_AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


def lazy_calls(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Each step calls `function`, which must be written in C, with no check for signals."""
    return itertools.starmap(function, itertools.repeat(arguments))


def postponed(interrupt: BaseException) -> Iterator[Any]:
    """A step makes this thread raise `interrupt` at its next check for signals."""
    kind = type(interrupt)
    if interrupt.args:
        # Only a class can be sent, and SystemExit must keep its code.
        kind = type(kind.__name__, (kind,), {"__new__": lambda cls: interrupt})
    return lazy_calls(_raise_in_thread, _thread.get_ident(), kind)


def check_signals_when_ort_fails() -> None:
    """Lets the interrupt replace the failure with which we stopped ORT.

    A call that raises is not followed by a check for signals, so ORT's `Fail` would pass the
    caller's `except KeyboardInterrupt`. A constructor written in Python brings a check.
    """
    binding = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
    if binding is not None and "__init__" not in vars(binding.Fail):
        binding.Fail.__init__ = _construct_exception


def _construct_exception(self: Exception, *arguments: object) -> None:
    Exception.__init__(self, *arguments)
