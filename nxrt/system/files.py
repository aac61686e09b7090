"""The user's folders, their permissions, and files that several processes share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from nxrt.system import IS_WINDOWS

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


DRAFT_SUFFIX = ".tmp"
PATH_TYPE: Any = ctypes.c_wchar_p if IS_WINDOWS else ctypes.c_char_p
PATH_ENCODING = "utf-16-le" if IS_WINDOWS else "utf-8"
"""The type and the encoding of a path in ORT's C API."""


def cache_folder() -> Path:
    """The user's cache folder, created with mode 0700. `NXRT_CACHE_DIR` overrides its place.

    Raises OSError if it cannot be created, or if other users could plant code in it.
    """
    folder = Path(os.path.realpath(os.environ.get("NXRT_CACHE_DIR") or _default_cache_folder()))
    make_private_folder(folder)
    # Windows has no such modes, and keeps a user's application data private.
    if not IS_WINDOWS and _others_can_write(folder.stat()):
        raise PermissionError(f"other users can write to the cache folder {folder}")
    return folder


def _default_cache_folder() -> str:
    return platformdirs.user_cache_dir("nxrt")


def config_folder() -> Path:
    """The user's configuration folder, which may not exist. `NXRT_CONFIG_DIR` overrides it."""
    if chosen := os.environ.get("NXRT_CONFIG_DIR"):
        return Path(chosen)
    folder = platformdirs.user_config_path("nxrt")
    if not folder.is_absolute():  # The working folder may hold a stranger's files.
        raise FileNotFoundError(f"the configuration folder {folder} is no absolute path")
    return folder


def make_private_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


class Draft:
    """A file that is written beside `path` and then renamed, so that no reader sees a part."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._draft = path.with_name(f".nxrt-{os.urandom(8).hex()}{DRAFT_SUFFIX}")

    @contextlib.contextmanager
    def open(self, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
        """`durable` waits until the content is on the disk. A failure discards the draft."""
        try:
            with open(self._draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            self.discard()
            raise

    def commit(self, overwrite: bool = True) -> None:
        """It may be repeated. Processes that have an older file mapped keep its pages."""
        if overwrite and self._draft.exists():
            self._draft.replace(self._path)
        elif not overwrite:
            with contextlib.suppress(FileExistsError):
                os.link(self._draft, self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._draft.unlink()


def write_atomically(path: Path, content: bytes, mode: int = 0o600, once: bool = False) -> None:
    """With `once`, the file is durable, and the first of several writers wins."""
    draft = Draft(path)
    try:
        with draft.open(mode, durable=once) as file:
            file.write(content)
        draft.commit(overwrite=not once)
    finally:
        draft.discard()


class NameLocks:
    """Locks between processes, each on a byte of an empty file. They end with their process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._files: dict[Path, int] = {}
        self._held: dict[str, Path] = {}

    def acquire(self, path: Path, name: str) -> bool:
        """Does not wait. The threads of a process share its locks."""
        with self._lock:
            try:
                if path not in self._files:
                    self._files[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                self._set(path, name, True)
                self._held[name] = path
            except BlockingIOError:
                return False
            finally:
                self._close_unused()
            return True

    def release(self, name: str) -> None:
        with self._lock:
            if path := self._held.pop(name, None):
                with contextlib.suppress(OSError):
                    self._set(path, name, False)
                self._close_unused()

    def _set(self, path: Path, name: str, is_locked: bool) -> None:
        file, at = self._files[path], zlib.crc32(name.encode())
        if sys.platform != "win32":
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN, 1, at)
        elif not (is_locked and name in self._held):
            os.lseek(file, at, os.SEEK_SET)
            try:
                msvcrt.locking(file, msvcrt.LK_NBLCK if is_locked else msvcrt.LK_UNLCK, 1)
            except PermissionError:
                raise BlockingIOError from None

    def _close_unused(self) -> None:
        """Closing any descriptor of a file would end all of this process's locks on it."""
        for path in self._files.keys() - self._held.values():
            os.close(self._files.pop(path))

    def forget(self) -> None:
        """For the child of a fork, which inherits no lock."""
        self._lock, self._held = threading.RLock(), {}
        self._close_unused()


def map_file(path: str | Path) -> mmap.mmap | bytes:
    """Maps a file read-only and shared, so that worker processes share its pages."""
    with open(path, "rb") as file:
        is_empty = os.fstat(file.fileno()).st_size == 0
        return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def others_have_access(status: os.stat_result) -> bool:
    return bool(status.st_mode & 0o077) or status.st_uid not in (os.geteuid(), 0)


def _others_can_write(status: os.stat_result) -> bool:
    # With a umask of 002, folders are writable by a group that holds their owner alone.
    shared_group = status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid()
    foreign_owner = status.st_uid not in (os.geteuid(), 0)
    return bool(status.st_mode & stat.S_IWOTH or shared_group or foreign_owner)
