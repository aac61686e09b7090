"""Windows' own calls for files, where Python's give no say over sharing and access lists."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from ctypes import byref, c_int, c_uint32, c_void_p, c_wchar_p
from pathlib import Path
from typing import Any, TypeVar

from nxrt.system import windows_function
from nxrt.system.paths import draft_in, full_path, long_path

assert sys.platform == "win32"

import msvcrt  # noqa: E402

T = TypeVar("T")

READ, WRITE, DELETE, _READ_CONTROL = 0x8000_0000, 0x4000_0000, 0x1_0000, 0x2_0000
PATIENCE_SECONDS = 2.0
_SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING = 7, 1, 3
_FOLDER_OR_LINK_ITSELF = 0x0220_0000
_OWNER_AND_ACCESS_LIST = 5
_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32

_kernel, _security = (functools.partial(windows_function, x) for x in ("kernel32", "advapi32"))
_create_file = _kernel(
    "CreateFileW", ctypes.c_ssize_t, c_wchar_p, c_uint32, c_int, c_void_p, c_int, c_int, c_void_p
)
_create_folder = _kernel("CreateDirectoryW", c_int, c_wchar_p, c_void_p)
_lock_range = _kernel("LockFileEx", c_int, c_void_p, *[c_int] * 4, c_void_p)
_free = _kernel("LocalFree", c_void_p, c_void_p)
_token_facts = _security("GetTokenInformation", c_int, c_void_p, c_int, c_void_p, c_int, c_void_p)
_sid_to_text = _security("ConvertSidToStringSidW", c_int, c_void_p, c_void_p)
_descriptor_of = _security("GetSecurityInfo", c_int, c_void_p, c_int, c_int, *[c_void_p] * 5)
_from_sddl = _security(
    "ConvertStringSecurityDescriptorToSecurityDescriptorW", c_int, c_wchar_p, c_int, *[c_void_p] * 2
)
_to_sddl = _security(
    "ConvertSecurityDescriptorToStringSecurityDescriptorW",
    *(c_int, c_void_p, c_int, c_int, c_void_p, c_void_p),
)


class _SecurityAttributes(ctypes.Structure):
    _fields_ = ("size", c_uint32), ("descriptor", c_void_p), ("is_inherited", c_int)


def _require(success: object, path: object = None, code: int = 0) -> None:
    if not success:
        code = code or ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code).strip(" ."), path, code)


@contextlib.contextmanager
def _freed(pointer: Any) -> Iterator[Any]:
    try:
        yield pointer
    finally:
        _free(pointer)


def _as_text(descriptor: c_void_p) -> str:
    with _freed(c_wchar_p()) as text:
        _require(_to_sddl(descriptor, 1, _OWNER_AND_ACCESS_LIST, byref(text), None))
        return str(text.value)


@functools.cache
def user() -> str:
    """This process's account as SDDL spells it: a SID, or an alias such as LA."""
    token_user, own_token = (c_void_p * 16)(), -4
    _require(_token_facts(own_token, 1, token_user, ctypes.sizeof(token_user), byref(c_int())))
    with _freed(c_wchar_p()) as sid, _freed(c_void_p()) as descriptor:
        _require(_sid_to_text(token_user[0], byref(sid)))
        _require(_from_sddl(f"O:{sid.value}", 1, byref(descriptor), None))
        return _as_text(descriptor).removeprefix("O:").partition("D:")[0]


@functools.cache
def _private(inheritance: str) -> Any:
    """It names the user, and not the owner: what an elevated process makes is not the user's."""
    entries = "".join(f"(A;{inheritance};FA;;;{x})" for x in (user(), "SY", "BA"))
    _require(_from_sddl(f"D:P{entries}", 1, byref(descriptor := c_void_p()), None))
    return byref(_SecurityAttributes(ctypes.sizeof(_SecurityAttributes), descriptor, False))


def _open(path: str, access: int, how: int, attributes: Any = None, flags: int = 0) -> int:
    if "\0" in (path := os.fspath(path)):
        raise ValueError("embedded null character")
    handle = _create_file(path, access, _SHARE_ALL, attributes, how, flags, None)
    _require(handle != -1, path)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def open_shared(path: str, access: int = READ) -> int:
    """A descriptor that, unlike Python's, lets others rename and delete the file."""
    return patiently(lambda: _open(path, access, _OPEN_EXISTING))


def open_at_end_alone(path: str) -> int:
    """Until this descriptor is closed, other callers wait. Readers do not."""
    descriptor, is_exclusive = open_shared(path, WRITE), 2
    far_beyond_the_end = (ctypes.c_uint64 * 4)(0, 0, 1 << 62)  # An OVERLAPPED.
    # Should the file system have no locks, a rare lost line is better than none at all.
    _lock_range(msvcrt.get_osfhandle(descriptor), is_exclusive, 0, 1, 0, far_beyond_the_end)
    os.lseek(descriptor, 0, os.SEEK_END)
    return descriptor


def create_private_file(path: str) -> int:
    return _open(path, WRITE, _CREATE_NEW, _private(""))


def create_private_folder(path: str) -> None:
    _require(_create_folder(path, _private("OICI")), path)


def security_of(file: int | str) -> str:
    """The owner and the access list of a descriptor or a path, in SDDL. No link is followed."""
    if isinstance(file, str):
        file = _open(file, _READ_CONTROL, _OPEN_EXISTING, flags=_FOLDER_OR_LINK_ITSELF)
        try:
            return security_of(file)
        finally:
            os.close(file)
    with _freed(c_void_p()) as descriptor:
        results = None, None, None, None, byref(descriptor)
        code = _descriptor_of(msvcrt.get_osfhandle(file), 1, _OWNER_AND_ACCESS_LIST, *results)
        _require(not code, code=code)
        return _as_text(descriptor)


def patiently(action: Callable[[], T], *more_codes: int) -> T:
    """Waits a little for a program that holds the file, as virus scanners do with each new one."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return action()
        except PermissionError as error:
            if (
                error.winerror not in (_SHARING_VIOLATION, *more_codes)
                or time.monotonic() > deadline
            ):
                raise
        time.sleep(0.01)


def rename(old: Path, new: Path) -> None:
    """Fails if `new` exists. A folder is denied it while one of its files is open."""
    patiently(lambda: os.rename(long_path(old), long_path(new)), _ACCESS_DENIED)


def replace_all(drafts: Mapping[Path, Path]) -> None:
    """Renames each draft to its key.

    Windows replaces no file that is in use, but may rename it. So the old files move aside first,
    and all come back if one step fails.
    """
    if len(drafts) == 1:
        with contextlib.suppress(PermissionError):
            os.replace(*drafts.values(), *drafts)
            return
    tags = {path: f"{zlib.crc32(os.fsencode(path.name.lower())):08x}-" for path in drafts}
    aside = [(path, draft_in(path.parent, tags[path])) for path in reversed(tags) if path.is_file()]
    with contextlib.ExitStack() as undo:
        for old, new in *aside, *((draft, path) for path, draft in drafts.items()):
            rename(old, new)
            undo.callback(rename, new, old)
        undo.pop_all()
    for path, tag in tags.items():  # With any that an earlier time has left.
        for old in Path(full_path(path.parent)).glob(f".nxrt-{tag}*"):
            # Unlike `os.unlink`, this takes a mapped file, which goes when it is closed.
            with contextlib.suppress(OSError):
                os.close(os.open(old, os.O_RDONLY | os.O_TEMPORARY))
