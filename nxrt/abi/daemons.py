"""Lets the process exit while a daemon thread is inside a callback.

Before 3.14, Python ends such a thread with `pthread_exit`. On Linux that unwinds the stack through
ORT's C++ frames, which aborts the process. A cleanup handler stops the thread before it gets there.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable

_RECORD_WORDS = 4
_libc = ctypes.PyDLL(None) if sys.platform == "linux" else None
_push = getattr(_libc, "_pthread_cleanup_push", None)


def call_parking_at_exit(function: Callable[..., object], arguments: tuple[int, ...]) -> object:
    """Calls `function`. If Python ends this thread meanwhile, it sleeps instead."""
    if not (_libc and _push) or threading.get_ident() == threading.main_thread().ident:
        return function(*arguments)
    # glibc runs a handler whose record is not on the stack before it unwinds the first frame.
    record = (ctypes.c_size_t * _RECORD_WORDS)()
    try:
        _push(record, _libc.pause, None)
        return function(*arguments)
    finally:
        _libc._pthread_cleanup_pop(record, 0)
