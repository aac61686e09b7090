"""Turns an exception from a user's compiled function into the message of a failed run.

Compiled code finds `_handle` by name, so it holds no address and can be stored. It reports the
file and line at which the function was compiled, which this maps to where the function is now.
"""

from __future__ import annotations

import ctypes
import json
import pickle
from collections.abc import Sequence
from types import CodeType
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from nxrt.extend.calls import describe
from nxrt.extend.digests import Digest
from nxrt.extend.frozen import codes_in
from nxrt.runtime import failures

HANDLER = "nxrt_user_raised"

_present: dict[str, Sequence[CodeType]] = {}
"""This process's functions, by their digest."""


def origin_of(digest: Digest | None) -> str:
    """The text that compiled code passes to the handler: where each function began."""
    places = [(x.co_filename, x.co_firstlineno) for x in digest.codes] if digest else []
    return json.dumps([digest and digest.text, places])


def note_places(digest: Digest) -> None:
    _present[digest.text] = digest.codes


def _moved(origin: bytes, file: str, line: int) -> tuple[str, int]:
    digest, places = json.loads(origin)
    for (old_file, start), code in zip(places, _present.get(digest, ()), strict=False):
        now = line - start + code.co_firstlineno
        if old_file == file and any(
            now == x[2] for each in codes_in(code) for x in each.co_lines()
        ):
            return code.co_filename, now
    return file, line


def _message(origin: bytes, raised: Any) -> str:
    if isinstance(raised, BaseException):
        return describe(raised)
    pickled, values = raised
    kind, arguments, place = pickle.loads(pickled)
    computed = iter(values or ())
    arguments = [next(computed) if isinstance(x, ir.Value) else x for x in arguments]
    text = describe((kind or RuntimeError)(*arguments))
    return text if place is None else "{} ({}, line {})".format(text, *_moved(origin, *place[1:]))


@ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.py_object)  # type: ignore[untyped-decorator]
def _handle(origin: bytes, raised: Any) -> int:
    try:
        return failures.post(_message(origin, raised))
    except BaseException as error:  # ctypes would return 0, which means success.
        return failures.post(f"its exception cannot be shown: {describe(error)}")


llvm.add_symbol(HANDLER, ctypes.cast(_handle, ctypes.c_void_p).value)
