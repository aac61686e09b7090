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
_own_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("own_watchers", default=())


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """Meanwhile, `watcher` sees the passes of this thread."""
    token = _own_watchers.set((*_own_watchers.get(), watcher))
    try:
        yield
    finally:
        _own_watchers.reset(token)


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
    for watcher in (*watchers, *_own_watchers.get()):
        watcher(outcome)
    return result
