"""Reads and copies Python's `SessionOptions`, as far as ORT's binding allows."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from nxrt.errors import NxrtError
from nxrt.system.forks import delaying_forks

if TYPE_CHECKING:
    import onnxruntime as ort

# A model with no nodes: IR version 8, a graph named "g" and opset 17.
_EMPTY_MODEL = b"\x08\x08\x3a\x03\x12\x01g\x42\x02\x10\x11"
_lock = threading.RLock()


def copy_options(options: ort.SessionOptions, source: str | bytes) -> ort.SessionOptions:
    """Python cannot clone SessionOptions, but a session hands out a copy of its own."""
    from onnxruntime.capi import _pybind_state

    takes_onnx = config_entry(options, "session.load_model_format") != "ORT"
    model = _EMPTY_MODEL if takes_onnx else source
    with delaying_forks(), _lock:
        # A session that profiles opens its file at once.
        profiles, options.enable_profiling = options.enable_profiling, False
        try:
            opened = _pybind_state.InferenceSession(options, model, isinstance(model, str), False)
        finally:
            options.enable_profiling = profiles
    if (copy := opened.session_options) is options:
        raise NxrtError("this release of ORT gives no copy of SessionOptions: use nxrt.register")
    copy.enable_profiling = profiles
    return copy


def config_entry(options: ort.SessionOptions, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None
