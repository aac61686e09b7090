"""Turns nxrt on and off for a process, and for the workers that `multiprocessing` starts."""

from __future__ import annotations

import dataclasses
import importlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nxrt.activation import settings
from nxrt.activation._nxrt_import_hook import ImportHook
from nxrt.activation.outcomes import warn_once
from nxrt.activation.settings import Settings
from nxrt.options import Options, as_text, starts_in_background
from nxrt.system.forks import delaying_forks

_ADAPTERS = {
    "onnxruntime": "nxrt.activation.inference_session",
    "onnxruntime_genai": "nxrt.activation.genai",
}
"""By library. An adapter's `replacements` gives each (owner, attribute, new value) to set."""

_lock = threading.RLock()
_replaced: dict[str, list[tuple[Any, str, Any, Any]]] = {}
"""By library: each owner, attribute, original value and new value."""
_base: Settings | None = None
"""The settings of `nxrt exec`, or empty ones. None until nxrt is first turned on or off."""


class Enabled:
    """What `enable` returns. At the end of a `with` block, it undoes that one call."""

    def __init__(self, entry: Settings) -> None:
        self._entry = entry

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        # Not `pop`: the blocks of several threads may end in any order.
        with _changing() as stack:
            stack[:] = [entry for entry in stack if entry is not self._entry]

    def __repr__(self) -> str:
        return f"<nxrt.enable({self._entry.options or ''})>"


def enable(*, start: str | None = None, **provider_options: object) -> Enabled:
    """Puts nxrt ahead of ORT's CPU provider in every later session, whoever creates it.

    This holds for all threads, and for forked and spawned workers. If nxrt cannot serve a model,
    the `nxrt` logger gives the cause, and ORT runs it. The latest call's options apply.
    `start` is that of `nxrt.session`. It defaults to that of `nxrt exec`, or else "blocking".
    """
    given = {name: as_text(value) for name, value in provider_options.items()}
    Options.parse(given)
    base = start_under_exec(os.environ.get(settings.VARIABLE))
    start = base.start if start is None else start
    entry = dataclasses.replace(base, options=base.options | given, start=start)
    starts_in_background(start)
    _pass_on_to_workers()
    with _changing() as stack:
        stack.append(entry)
    return Enabled(entry)


def disable() -> None:
    """Undoes every call of `enable`, and `nxrt exec`. Sessions that exist stay on nxrt."""
    start_under_exec(os.environ.get(settings.VARIABLE))
    _pass_on_to_workers()
    with _changing() as stack:
        stack.clear()


def start_under_exec(text: str | None) -> Settings:
    """Applies the settings of `nxrt exec`, if any. Only a process's first call does so."""
    global _base
    with _changing() as stack:
        if _base is None:
            _base = Settings.from_json(text) if text else Settings()
            stack.extend([_base] if text else [])
        return _base


@contextmanager
def _changing() -> Iterator[list[Settings]]:
    """Gives the stack to change, then makes the libraries agree with it."""
    with delaying_forks(), _lock:
        yield settings.stack
        if settings.stack:
            _hook.install()
        else:
            _hook.remove()
            _restore()
    for library in _ADAPTERS:
        if settings.stack and sys.modules.get(library):
            _adapt(library)


def _adapt(library: str) -> None:
    """A release that has changed too much for its adapter must still be importable."""
    try:
        _replace_in(library)
    except (ImportError, AttributeError, KeyError) as error:
        warn_once(f"nxrt cannot adapt this release of {library}, so ORT runs its models: {error!r}")


def _replace_in(library: str) -> None:
    # Outside the lock: this waits for any thread that is importing the library, hook included.
    importlib.import_module(library)
    adapter = importlib.import_module(_ADAPTERS[library])
    with delaying_forks(), _lock:
        if settings.stack and library not in _replaced:
            changes = adapter.replacements()
            _replaced[library] = [(x, name, vars(x)[name], new) for x, name, new in changes]
            for owner, name, _, new in _replaced[library]:
                setattr(owner, name, new)


def _restore() -> None:
    while _replaced:
        for owner, name, original, new in _replaced.popitem()[1]:
            # Another tool may have wrapped ours since. Ours then stays, and passes calls on.
            if vars(owner)[name] is new:
                setattr(owner, name, original)


_hook = ImportHook(_ADAPTERS, _adapt)


class _Inheritance:
    """Unpickled in a new worker, it gives that the state that the parent had when it pickled it."""

    def __reduce__(self) -> tuple[Callable[..., _Inheritance], tuple[Settings | None]]:
        return _inherit, (settings.current(),)


def _inherit(entry: Settings | None) -> _Inheritance:
    start_under_exec(os.environ.get(settings.VARIABLE))
    with _changing() as stack:
        stack[:] = [entry] if entry else []
    return _Inheritance()


def _pass_on_to_workers() -> None:
    """Each `Process` copies this dict, and a spawned one unpickles it before its target.

    An environment variable would miss a fork server that runs already, and `python -I`.
    """
    multiprocessing.current_process()._config["nxrt"] = _Inheritance()  # type: ignore[attr-defined]
