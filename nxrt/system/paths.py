"""What a system allows in a file's name, and how long a path may be."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from ctypes import c_int, c_wchar_p
from pathlib import Path, PurePath, PureWindowsPath

from nxrt.system import IS_WINDOWS, libc, windows_function

DRAFT_SUFFIX = ".tmp"
_LONGEST = 247
"""Windows' limit of 260 characters, as it applies to a folder."""
_SPECIAL_ON_WINDOWS = (
    r'[\0-\x1f<>:"|?*]|[. ]\Z|.{256}'
    r"|\A(?i:CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]) *(\.|\Z)"
)
"""A stream, a wildcard, an ending that Windows drops, too long a name, or a device."""


def long_path(path: str | os.PathLike[str], room: int = 0) -> str:
    r"""A spelling that works with `room` more characters. On Windows it may begin with `\\?\`."""
    text = os.fspath(path)
    if not IS_WINDOWS or "\0" in text or len(whole := os.path.abspath(text)) + room <= _LONGEST:
        return text
    if whole.startswith(("\\\\?\\", "\\\\.\\")):
        return whole
    return f"\\\\?\\UNC{whole[1:]}" if whole.startswith("\\\\") else f"\\\\?\\{whole}"


def full_path(path: str | os.PathLike[str]) -> str:
    """The spelling that suits any length, in which two absolute paths can be compared."""
    return long_path(path, _LONGEST)


def real_path(path: str | os.PathLike[str], room: int = 0) -> str:
    return long_path(os.path.realpath(long_path(path)), room)


def reachable(path: str | os.PathLike[str]) -> str:
    """`long_path`, but only if the file is not found without it.

    For a model, since ORT appends names with `/` in them, which that spelling does not take.
    """
    text = os.fsdecode(path)
    return long_path(text) if IS_WINDOWS and not os.path.exists(text) else text


def draft_in(folder: Path, tag: str = "") -> Path:
    """A name that nothing else has."""
    return Path(long_path(folder / f".nxrt-{tag}{os.urandom(8).hex()}{DRAFT_SUFFIX}"))


def stays_inside(name: str, kind: type[PurePath] = PurePath) -> bool:
    """Whether `name`, taken from a folder, is an ordinary file in or below it. Links aside."""
    path = kind(name)
    parts = path.parts if isinstance(path, PureWindowsPath) else ()
    if any(re.search(_SPECIAL_ON_WINDOWS, part) for part in parts):
        return False
    return not (path.anchor or ".." in path.parts or "\0" in name)


def decode_name(name: str | bytes) -> str:
    """`os.fsdecode`, which on Windows would fail for a name that is not UTF-8."""
    encoding = sys.getfilesystemencoding()
    return name if isinstance(name, str) else name.decode(encoding, "surrogateescape")


@contextlib.contextmanager
def utf8_paths() -> Iterator[None]:
    """C++ then reads this thread's narrow paths as UTF-8, and not in Windows' code page."""
    if not IS_WINDOWS:
        yield
        return
    own_locale, character_types = 1, 2
    set_locale = windows_function("ucrtbase", "_wsetlocale", c_wchar_p, c_int, c_wchar_p)
    scope, before = libc._configthreadlocale(own_locale), set_locale(character_types, None)
    try:
        set_locale(character_types, ".UTF-8")
        yield
    finally:
        set_locale(character_types, before)
        libc._configthreadlocale(scope)
