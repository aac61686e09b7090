"""A thread's arithmetic, its Ctrl-C, and its fate when Python exits."""

from __future__ import annotations

import contextlib
import ctypes
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from nxrt.system import IS_MACOS, IS_WINDOWS, libc, libc_with_gil
from nxrt.system.forks import delaying_forks, stop_delaying_forks
from nxrt.system.native import function_address

_own = threading.local()
_CTRL_C_SECONDS = 0.05
_FE_DFL_ENV: Any = ctypes.c_void_p(-1)
if IS_WINDOWS:
    _FE_DFL_ENV = (ctypes.c_uint32 * 2)(0x3F00003F, 0)
elif IS_MACOS:
    _FE_DFL_ENV = ctypes.byref(ctypes.c_char.in_dll(libc, "_FE_DFL_ENV"))
_Record = ctypes.c_size_t * 8
"""Room for a `fenv_t`, or for a cleanup handler's record."""


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For planning and compiling: delays forks, and sets IEEE 754's default arithmetic.

    `session.set_denormal_as_zero`, or any library, may have left the thread flushing denormals or
    rounding another way. That would change the constants in code that the cache keeps.
    """
    with delaying_forks(), _stopping_points():
        libc_with_gil.fegetenv(saved := _Record())
        try:
            libc_with_gil.fesetenv(_FE_DFL_ENV)
            yield
        finally:
            libc_with_gil.fesetenv(saved)


class Background(threading.Thread):
    """A daemon thread that exit can stop for good, wherever it enters or leaves `undisturbed`."""

    is_stopping = False
    _depth, _is_stopped = 0, False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(daemon=True, **arguments)

    def run(self) -> None:
        _own.background = self
        super().run()

    @property
    def is_outside_ort(self) -> bool:
        """Once `is_stopping` is set, a thread for which this holds never returns to ORT."""
        return self._depth > 0 or self._is_stopped

    def step(self, deeper: int) -> None:
        self._depth += deeper
        if self.is_stopping:
            self._is_stopped = True
            stop_delaying_forks()  # A later exit handler may fork.
            threading.Event().wait()


def is_in_background() -> bool:
    return hasattr(_own, "background")


@contextlib.contextmanager
def _stopping_points() -> Iterator[None]:
    if (thread := getattr(_own, "background", None)) is None:
        yield
        return
    thread.step(1)
    try:
        yield
    finally:
        thread.step(-1)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """The first Ctrl-C takes effect when the block ends, and a second one at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not (callable(handler) and _is_main_thread()):
        yield
        return
    deferred = []

    def defer(*arguments: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        deferred.append(arguments)

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in deferred:
            handler(*arguments)


def wait_for(event: threading.Event, timeout: float | None = None) -> bool:
    """`event.wait`, which Ctrl-C can interrupt on Windows too."""
    if IS_WINDOWS and _is_main_thread():
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (timeout := deadline - time.monotonic()) > _CTRL_C_SECONDS:
            if event.wait(_CTRL_C_SECONDS):
                return True
    return event.wait(timeout)


def _has_cleanup_handlers(library: Any) -> bool:
    """Whether `_pthread_cleanup_push` exists, and keeps the handler in a record of four words."""
    if not (hasattr(library, "_pthread_cleanup_push") and hasattr(library, "_pthread_cleanup_pop")):
        return False
    record = _Record()
    try:
        library._pthread_cleanup_push(record, libc.pause, None)
        return record[0] == function_address("pause") and not any(record[4:])
    finally:
        library._pthread_cleanup_pop(record, 0)


_parks_threads = sys.version_info < (3, 14) and _has_cleanup_handlers(libc_with_gil)


def call_parking_at_exit(function: Callable[..., object], arguments: tuple[int, ...]) -> object:
    """Calls `function`. If Python exits meanwhile, this daemon thread sleeps instead of ending.

    Before 3.14, Python ends such a thread with `pthread_exit`, whose unwinding of ORT's C++ frames
    aborts the process. glibc first runs any cleanup handler whose record is not on the stack.
    macOS has no such function and needs none, since its `pthread_exit` unwinds nothing.
    """
    if not _parks_threads or _is_main_thread():
        return function(*arguments)
    record = _Record()
    try:
        libc_with_gil._pthread_cleanup_push(record, libc.pause, None)
        return function(*arguments)
    finally:
        libc_with_gil._pthread_cleanup_pop(record, 0)
