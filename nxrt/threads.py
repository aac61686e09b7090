"""Spreads work that frees the GIL, such as copying and hashing weights, over threads."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8
"""More would only wait for memory."""


def map_on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """`function` sees the caller's context variables. No thread is left when this returns."""
    if (threads := min(threads, len(items), _MOST_THREADS)) < 2:
        return list(map(function, items))
    context, pool = contextvars.copy_context(), ThreadPoolExecutor(threads)
    try:
        try:
            results = pool.map(lambda item: context.copy().run(function, item), items)
        except RuntimeError:  # Python is exiting, or may start no more threads.
            pool.shutdown(cancel_futures=True)
            results = map(function, items)
        return list(results)
    finally:
        pool.shutdown(cancel_futures=True)
