"""`OrtEpProfilerImpl`, through which our steps enter ORT's own trace. ORT has it from 1.25."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import re
import time
from typing import NamedTuple

from nxrt.abi import api, guard
from nxrt.abi.api import encode_message, ort, write_word
from nxrt.abi.generated import OrtProfilingEventCategory
from nxrt.abi.getters import c_strings, released, result_of
from nxrt.abi.structs import Struct, callback_for

_FIRST_VERSION = 25
_MAX_SPANS = 1_000_000
"""ORT stops at this many events of its own."""


class Span(NamedTuple):
    """One event of a trace. Times are those of `time.perf_counter_ns`."""

    name: str
    start: int
    end: int
    thread: int
    details: dict[str, str]


class Trace:
    """The spans of one session, gathered while ORT profiles it."""

    def __init__(self, ep: Struct, no_op: int) -> None:
        self.is_on = False
        self._no_op = no_op
        self._owner = 0
        self._origin = 0
        self._spans: list[Span] = []
        if api.is_available("CreateProfilingEvent"):
            ep.set_version(_FIRST_VERSION)
            ep.implement("CreateProfiler", self._create, must_finish=True)

    def add(self, spans: list[Span]) -> None:
        if self.is_on and len(self._spans) < _MAX_SPANS:
            self._spans += spans

    def _create(self, ep: int, result: int) -> None:
        """`CreateProfiler`. The first is the session's; those for single runs are refused."""
        if not self._owner:
            profiler = Struct("OrtEpProfilerImpl", Release=_release(self._no_op).address)
            profiler.set_version(_FIRST_VERSION)
            profiler.implement("StartProfiling", self._start, must_finish=True)
            profiler.implement("EndProfiling", self._end)
            _profilers[profiler.address] = profiler
            write_word(result, profiler.address)
            self._owner = profiler.address
        else:
            write_word(result, 0)

    def _start(self, this: int, elapsed: int) -> None:
        self.is_on, self._origin = True, time.perf_counter_ns() - elapsed

    def _end(self, this: int, container: int) -> None:
        spans, self._spans, self.is_on = self._spans, [], False
        for span in spans:
            with released("ProfilingEvent", self._event_for(span)) as event:
                ort.ProfilingEventsContainer_AddEvents(container, (ctypes.c_size_t * 1)(event), 1)

    def _event_for(self, span: Span) -> int:
        start, end = ((moment - self._origin) // 1000 for moment in (span.start, span.end))
        keys, values = (c_strings(map(_plain, x)) for x in (span.details, span.details.values()))
        kind = OrtProfilingEventCategory.OrtProfilingEventCategory_KERNEL
        header = kind, os.getpid(), span.thread, _plain(span.name), start, end - start
        return result_of(ort.CreateProfilingEvent, *header, keys, values, len(keys))


def _plain(text: str) -> bytes:
    """Replaces JSON's special characters, which older releases of ORT do not escape."""
    return re.sub(rb'["\\\x00-\x1f]|^[\[{]', b"_", encode_message(text))


_profilers: dict[int, Struct] = {}
"""ORT may release a profiler after its provider, or while Python finalises."""


@functools.cache
def _release(no_op: int) -> guard.Callback:
    def disarm() -> None:
        for profiler in list(_profilers.values()):
            profiler.set("Release", no_op)
            profiler.set("EndProfiling", no_op)

    atexit.register(disarm)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_profilers))
    return callback_for(
        "OrtEpProfilerImpl", "Release", lambda this: _profilers.pop(this, None), must_finish=True
    )
