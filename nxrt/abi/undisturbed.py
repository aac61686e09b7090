"""The conditions under which nxrt plans, folds and compiles."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nxrt.abi import forks

_FE_DFL_ENV = ctypes.c_void_p(-1)
_FENV_WORDS = 8
_libc = ctypes.PyDLL(None) if sys.platform == "linux" else None


@contextmanager
def undisturbed() -> Iterator[None]:
    """No other thread forks meanwhile, and this one has IEEE 754's default arithmetic.

    `session.set_denormal_as_zero`, or any library, may have left the thread flushing denormals or
    rounding another way. That would change the constants in code that the cache keeps.
    """
    with forks.held_off():
        if _libc is None:
            yield
            return
        saved = (ctypes.c_uint64 * _FENV_WORDS)()
        _libc.fegetenv(saved)
        try:
            _libc.fesetenv(_FE_DFL_ENV)
            yield
        finally:
            _libc.fesetenv(saved)
