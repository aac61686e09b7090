"""Keeps threads, forks and Ctrl-C out of work that leaves the process broken if it is cut off.

That is importing Numba, compiling one kernel, and loading code: each takes a second or so at most.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nxrt.abi.interrupts import deferring_ctrl_c

_lock = threading.RLock()

# A child would find the locks of Numba, LLVM and `import` held by a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def exclusive() -> Iterator[None]:
    with _lock, deferring_ctrl_c():
        yield
