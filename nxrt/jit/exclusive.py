"""Keeps threads, forks and Ctrl-C out of work that leaves the process broken if it is cut off.

That is importing Numba, compiling one kernel, and loading code: each takes a second or so at most.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nxrt.system import deferring_ctrl_c, undisturbed

_lock = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    with undisturbed(), _lock, deferring_ctrl_c():
        yield
