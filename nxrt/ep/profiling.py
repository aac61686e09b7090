"""Times each wave of a partition, through a Python wrapper around the native `Compute`."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nxrt import bytecode
from nxrt.abi import guard
from nxrt.abi.api import StatusError, ort, take_message
from nxrt.abi.backend import Compiled
from nxrt.abi.profiler import Span, Trace
from nxrt.abi.structs import Struct
from nxrt.dtypes import Array
from nxrt.ep.variants import Partition, Variant
from nxrt.graph import Graph
from nxrt.system.forks import RunLock

_NativeCompute = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 3)


@dataclass(frozen=True)
class Visit:
    """One run of one partition. Times are those of `time.perf_counter_ns`."""

    partition: Partition
    variant: Variant | None
    """None if it had no wave to run, or was built during this very run."""
    start: int
    end: int
    waves: list[int]
    context: int
    """ORT's kernel context, which is valid only until the listener returns."""


class TracingProvider:
    """Stands between ORT and a provider, so that each run of a partition reaches `listen`."""

    def __init__(self, provider: Any, listen: Callable[[Visit], None]) -> None:
        self._provider, self._listen = provider, listen
        provider.device.keeps_plans = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._provider, name)

    def compile(self, graphs: Sequence[Graph]) -> list[Compiled]:
        partitions = self._provider.partitions
        return [_Traced(each, partitions, self._listen) for each in self._provider.compile(graphs)]


class _Traced:
    """A partition whose runs are timed. They are serialised: a variant has one timing table."""

    def __init__(
        self, compiled: Compiled, partitions: list[Partition], listen: Callable[[Visit], None]
    ) -> None:
        self._compiled, self._partitions, self._listen = compiled, partitions, listen
        self._native = _NativeCompute(compiled.compute)
        self._timings: dict[Variant, Array] = {}
        self._turn = RunLock()
        # A weak reference, so that the weights go with the session.
        this = weakref.proxy(self)
        self._callback = guard.status_callback(lambda *words: this._compute(*words), 3)
        self.compute: int = self._callback.address

    @property
    def state(self) -> int:
        return self._compiled.state

    def attach(self, ep: Struct) -> None:
        if attach := getattr(self._compiled, "attach", None):
            attach(ep)

    @functools.cached_property
    def _partition(self) -> Partition:
        """Found late: one in the body of a loop is built only when ORT asks for its state."""
        return next(each for each in self._partitions if each.state == self.state)

    def _compute(self, this: int, state: int, context: int) -> None:
        with self._turn.lock:
            planned = (each for each in self._partition.variants if each.waves)
            self._timings = {each: self._cleared(each) for each in planned}
            start = time.perf_counter_ns()
            status = self._native(this, state, context)
            end = time.perf_counter_ns()
            if status:
                code = ort.GetErrorCode(status)
                raise StatusError(take_message(status), code)
            variant = next((each for each, times in self._timings.items() if times.any()), None)
            waves = [] if variant is None else self._timings[variant].tolist()
            self._listen(Visit(self._partition, variant, start, end, waves, context))

    def _cleared(self, variant: Variant) -> Array:
        timings = self._timings.get(variant)
        if timings is None:
            timings = np.zeros(len(variant.waves), np.int64)
            variant.header[bytecode.Variant.TIMINGS] = timings.ctypes.data
        timings.fill(0)
        return timings


def report_to(trace: Trace, visit: Visit) -> None:
    """Adds a span for each wave to ORT's profile, back to back and ending with the visit."""
    if visit.variant is None:
        return
    spans, now = [], visit.end - sum(visit.waves)
    for wave, nanoseconds in zip(visit.variant.waves, visit.waves, strict=False):
        if not nanoseconds:
            continue
        nodes = dict.fromkeys(node for launch in wave for node in launch.nodes)
        name = " + ".join(dict.fromkeys(node.op_type for node in nodes)) or "copy"
        details = {"nodes": ", ".join(node.name or node.label for node in nodes)}
        thread = threading.get_native_id()
        spans.append(Span(f"nxrt: {name}", now, now + nanoseconds, thread, details))
        now += nanoseconds
    trace.add(spans)
