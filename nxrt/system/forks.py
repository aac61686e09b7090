"""A forked child must inherit no work that is half done, and no lock that nobody will free.

Each thread holds a lock of its own while it works, and a fork first takes them all.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nxrt.system import IS_WINDOWS

_registry = threading.RLock()
_own = threading.local()
_thread_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_taken: list[Any] = []
_renewed: weakref.WeakSet[RunLock] = weakref.WeakSet()


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Meanwhile, any other thread's fork waits. Threads do not wait for each other."""
    if getattr(_own, "is_inside", False):
        yield
        return
    if not hasattr(_own, "lock"):
        with _registry:
            _thread_locks.add(lock := threading.RLock())
            _own.lock = lock
    try:
        with _own.lock:
            _own.is_inside = True
            yield
    finally:
        _own.is_inside = False
        # Let a fork that has waited go first: back in ORT, this thread takes locks of ORT's.
        with _registry:
            pass


def stop_delaying_forks() -> None:
    """For a thread that will never leave `delaying_forks`."""
    _own.lock.release()


class RunLock:
    """A lock for work that is too long to delay a fork. The child gets a new, free `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        with delaying_forks():
            _renewed.add(self)


def _before_fork() -> None:
    _registry.acquire()
    for lock in list(_thread_locks):
        lock.acquire()
        _taken.append(lock)


def _after_fork() -> None:
    while _taken:
        _taken.pop().release()
    _registry.release()


def _in_child() -> None:
    _after_fork()
    for each in _renewed:
        each.lock = threading.Lock()


def after_fork(function: Callable[[], None]) -> None:
    """Has the child of each later fork call `function`."""
    if not IS_WINDOWS:
        os.register_at_fork(after_in_child=function)


if not IS_WINDOWS:
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
