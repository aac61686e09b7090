"""A critical section that excludes other threads, forks and Ctrl-C.

It guards importing Numba, compiling one kernel, and loading code. Each takes about a second at
most, and would leave the process broken if it were cut off.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nxrt.system.threads import deferring_ctrl_c, undisturbed

_lock = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    with undisturbed(), _lock, deferring_ctrl_c():
        yield
