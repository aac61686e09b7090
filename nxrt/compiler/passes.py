"""Runs a pass, and shows what it gave to whoever is watching."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

Before = TypeVar("Before")
After = TypeVar("After")
Rest = ParamSpec("Rest")


@dataclass(frozen=True)
class Outcome:
    name: str
    before: Any
    after: Any
    seconds: float


Watcher = Callable[[Outcome], None]

watchers: list[Watcher] = []
"""These see the passes of every thread."""
_own_watcher: ContextVar[Watcher | None] = ContextVar("own_watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """Meanwhile, `watcher` sees the passes of this thread."""
    token = _own_watcher.set(watcher)
    try:
        yield
    finally:
        _own_watcher.reset(token)


def run_pass(
    function: Callable[Concatenate[Before, Rest], After],
    form: Before,
    /,
    *arguments: Rest.args,
    **keywords: Rest.kwargs,
) -> After:
    start = time.perf_counter()
    result = function(form, *arguments, **keywords)
    outcome = Outcome(function.__name__, form, result, time.perf_counter() - start)
    for watcher in filter(None, (*watchers, _own_watcher.get())):
        watcher(outcome)
    return result
