"""Carries Ctrl-C from a callback, through ORT's C++ frames, to the Python code that called ORT.

CPython runs signal handlers and raises asynchronous exceptions at three kinds of instruction: a
function's entry, the end of a call and a backward jump. Stepping an iterator that is written in C
is none of them, so the iterators here let a callback act without being interrupted again.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import itertools
import opcode
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from nxrt.errors import NxrtError

Function = TypeVar("Function", bound=Callable[..., Any])

_AT_START, _AFTER_YIELD_FROM = 0, 2
"""Operands of the instruction RESUME."""
_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def _delegating() -> Iterator[None]:
    yield from ()


def _resume_operands(function: Callable[..., Any]) -> dict[int, int]:
    """The operand of each RESUME, by its offset in the bytecode."""
    code, resume = function.__code__.co_code, opcode.opmap.get("RESUME")
    return {i: code[i] for i in range(1, len(code), 2) if code[i - 1] == resume}


def without_entry_check(function: Function) -> Function:
    """Keeps CPython from raising a pending KeyboardInterrupt before the function's `try` begins.

    A function opens with RESUME, which checks for signals unless its operand says that it follows
    a `yield from`. This patches the operand, if CPython's own compiler confirms both values.
    """
    own, sample = _resume_operands(function), _resume_operands(_delegating)
    if [*own.values(), *sample.values()] != [_AT_START, _AT_START, _AFTER_YIELD_FROM]:
        version = sys.version.split()[0]
        raise NxrtError(f"nxrt does not know the bytecode of Python {version}: use an older one")
    code = bytearray(function.__code__.co_code)
    code[min(own)] = _AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


def lazy_calls(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """An iterator whose steps call the C function `function`, with no check for signals."""
    return itertools.starmap(function, itertools.repeat(arguments))


def postponed(interrupt: BaseException) -> Iterator[Any]:
    """An iterator whose step schedules `interrupt` for this thread's next check for signals."""
    kind = type(interrupt)
    if interrupt.args:
        # Only a class can be sent, and SystemExit must keep its code.
        kind = type(kind.__name__, (kind,), {"__new__": lambda cls: interrupt})
    return lazy_calls(_raise_in_thread, _thread.get_ident(), kind)


def check_signals_when_ort_fails() -> None:
    """Patches `Fail.__init__`, so that a postponed interrupt is raised in place of ORT's error.

    A call that raises is not followed by a check for signals, so ORT's `Fail` would pass the
    caller's `except KeyboardInterrupt`. A constructor written in Python brings a check.
    A class that is not a plain exception is left alone: the interrupt then follows the error.
    """
    binding = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
    fail: Any = getattr(binding, "Fail", None)
    if fail and fail.__init__ is Exception.__init__:
        with contextlib.suppress(TypeError):  # The class is immutable.
            fail.__init__ = _construct_exception


def _construct_exception(self: Exception, *arguments: object) -> None:
    Exception.__init__(self, *arguments)
