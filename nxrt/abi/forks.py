"""Keeps a forked child from inheriting work that is half done, or a lock that nobody will free."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_registry = threading.RLock()
_own = threading.local()
_thread_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_taken: list[Any] = []
_renewed: weakref.WeakSet[RunLock] = weakref.WeakSet()


@contextmanager
def held_off() -> Iterator[None]:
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


class RunLock:
    """For what may last too long for a fork to wait. A child finds `lock` free."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        with held_off():
            _renewed.add(self)


def _before() -> None:
    _registry.acquire()
    for lock in list(_thread_locks):
        lock.acquire()
        _taken.append(lock)


def _after() -> None:
    while _taken:
        _taken.pop().release()
    _registry.release()


def _in_child() -> None:
    _after()
    for each in _renewed:
        each.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
