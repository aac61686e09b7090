"""Says what became of each model: in a warning, and in the file behind `nxrt exec --report`."""

from __future__ import annotations

import json
import logging
import os
import time
import zlib
from collections.abc import Sequence
from typing import Any

from nxrt.activation.settings import Settings
from nxrt.system.files import append

_warnings: dict[str, object] = {}


def warn_once(message: str) -> None:
    # `setdefault` is atomic, so of two threads only one finds its own token.
    if _warnings.setdefault(message, token := object()) is token:
        logging.getLogger("nxrt").warning("%s", message)


class Outcome:
    """Of one session. Its load time counts from the creation of this object."""

    def __init__(self, source: str | bytes, settings: Settings) -> None:
        self._report, self._start = settings.report, time.perf_counter()
        self._is_recorded, self._seconds_on_ort = False, 0.0
        is_path = isinstance(source, str) and os.path.exists(source)
        self.source = os.path.abspath(source) if is_path else source

    @property
    def model(self) -> str:
        """How messages name the model."""
        if isinstance(self.source, str):
            return self.source
        return f"<{len(self.source):,} bytes in memory, CRC {zlib.crc32(self.source):08x}>"

    def served(self, providers: Sequence[Any]) -> None:
        """`providers` are nxrt's providers of the model. They count the nodes in bodies too."""
        if self._report:
            seconds = time.perf_counter() - self._start
            parts = [part.graph for provider in providers for part in provider.partitions]
            claimed = sum(len(graph.nodes) for part in parts for graph in part.all_graphs())
            declined = sum(len(provider.declined) for provider in providers)
            self._record(seconds=seconds, claimed=claimed, nodes=claimed + declined)

    def left_to_ort(self, cause: str) -> None:
        self._give_cause(cause, seconds=time.perf_counter() - self._start)

    def ended(self) -> None:
        """A session of `start="background"` is gone, whether or not it had moved to nxrt."""
        if not self._is_recorded:
            self._record(cause="it ended before nxrt was ready", seconds=self._seconds_on_ort)

    def loaded_on_ort(self) -> None:
        self._seconds_on_ort = time.perf_counter() - self._start

    def moved_to_ort(self, cause: str) -> None:
        self._give_cause(f"a run failed: {cause}")

    def _give_cause(self, cause: str, **figures: float) -> None:
        cause = " ".join(cause.split())
        warn_once(f"nxrt leaves {self.model} to ORT: {cause}")
        self._record(cause=cause, **figures)

    def _record(self, **fields: object) -> None:
        self._is_recorded = True
        if not self._report:
            return
        try:
            append(self._report, json.dumps({"model": self.model, **fields}).encode() + b"\n")
        except FileNotFoundError:
            pass  # This process has outlived the command, whose report is printed.
        except OSError as error:
            warn_once(f"nxrt cannot add to its report: {error}")
