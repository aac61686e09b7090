"""Shows a person at a terminal or in a notebook that a long compile is under way."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence

from nxrt.system.threads import is_in_background

_SHOWN_AFTER_SECONDS = 1.0
_PAUSE_SECONDS = 2.0
"""Batches that follow each other within this time, as a model's partitions do, are one compile."""
_WIDTH = 48

_started = _ended = -_PAUSE_SECONDS
_done = 0


def _show(text: str) -> None:
    if is_in_background():
        return
    with contextlib.suppress(OSError, ValueError, AttributeError):  # A missing or closed stream.
        if type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty():
            print(f"\r{text:{_WIDTH}}\r", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def counting(kernels: Sequence[str]) -> Iterator[Iterator[str]]:
    """Gives an iterator over the kernels that prints a progress line, wiped at the end."""
    global _started, _done
    is_shown = False
    if time.monotonic() - _ended > _PAUSE_SECONDS:
        _started, _done = time.monotonic(), 0
    total = _done + len(kernels)

    def each() -> Iterator[str]:
        global _ended, _done
        nonlocal is_shown
        for kernel in kernels:
            _done += 1
            if time.monotonic() - _started >= _SHOWN_AFTER_SECONDS:
                is_shown = True
                _show(f"nxrt: compiling kernel {_done} of {max(total, _done)}")
            yield kernel
            _ended = time.monotonic()

    try:
        yield each()
    finally:
        if is_shown:
            _show("")
