"""The user's folders, and files that several processes share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import shutil
import sys
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from nxrt.system import IS_WINDOWS
from nxrt.system.paths import draft_in, full_path, long_path, real_path
from nxrt.system.permissions import create_file, make_private_folder, others_can_write

if sys.platform == "win32":
    import msvcrt

    from nxrt.system import windows_files
else:
    import fcntl


PATH_TYPE: Any = ctypes.c_wchar_p if IS_WINDOWS else ctypes.c_char_p
PATH_ENCODING = "utf-16-le" if IS_WINDOWS else "utf-8"
"""The type and the encoding of a path in ORT's C API."""
ROOM = 130
"""The most characters that nxrt's own names add to a folder's path."""


def cache_folder() -> Path:
    """The user's cache folder, which is created private. `NXRT_CACHE_DIR` overrides its place.

    Raises OSError if it cannot be created, or if other users could plant code in it.
    """
    default = functools.partial(platformdirs.user_cache_dir, "nxrt", appauthor=False)
    return own_folder(os.environ.get("NXRT_CACHE_DIR") or default())


def recent_cache_folder() -> Path:
    """`cache_folder` as it was up to a second ago. Its checks cost more than reading an entry."""
    return _cache_folder_at(os.environ.get("NXRT_CACHE_DIR"), int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _cache_folder_at(place: str | None, second: int) -> Path:
    return cache_folder()


def own_folder(place: str) -> Path:
    """Creates the folder if need be. Raises OSError if other users could plant code in it."""
    folder = Path(real_path(place, ROOM))
    make_private_folder(folder)
    if others_can_write(folder):
        raise PermissionError(f"other users can write to the folder {folder}")
    return folder


def config_folder() -> Path:
    """The user's configuration folder, which may not exist. `NXRT_CONFIG_DIR` overrides it."""
    if not (folder := os.environ.get("NXRT_CONFIG_DIR")):
        folder = platformdirs.user_config_dir("nxrt", appauthor=False, roaming=False)
        if not os.path.isabs(folder):  # The working folder may hold a stranger's files.
            raise FileNotFoundError(f"the configuration folder {folder} is no absolute path")
    return Path(long_path(folder, ROOM))


def state_folder() -> Path:
    """For what nxrt has learnt about this machine, whichever cache is in use. It may not exist."""
    return platformdirs.user_state_path("nxrt", appauthor=False)


class Draft:
    """A file that is written beside `path` and then renamed, so that no reader sees a part."""

    def __init__(self, path: Path) -> None:
        self._path, self._draft = Path(long_path(path)), draft_in(path.parent)

    @contextlib.contextmanager
    def open(self, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
        """`durable` waits until the content is on the disk. A failure discards the draft."""
        try:
            with open(self._draft, "xb", opener=functools.partial(create_file, mode=mode)) as file:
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
            replace_files({self._path: self._draft})
        elif not overwrite:
            with contextlib.suppress(FileExistsError):
                _add_name(self._draft, self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            delete(self._draft)


@contextlib.contextmanager
def draft_folder(parent: Path, private: bool = False) -> Iterator[Path]:
    """A temporary folder. `tempfile`'s would, on Windows, make what is moved out of it private."""
    folder = draft_in(parent)
    make_private_folder(folder) if private or not IS_WINDOWS else folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(full_path(folder), ignore_errors=True)


def write_atomically(path: Path, content: bytes, mode: int = 0o600, once: bool = False) -> None:
    """With `once`, the file is durable, and the first of several writers wins."""
    draft = Draft(path)
    try:
        with draft.open(mode, durable=once) as file:
            file.write(content)
        # Windows cannot replace a file in use in one step, so there an equal file stays.
        draft.commit(overwrite=not (once or IS_WINDOWS))
        if IS_WINDOWS and not (once or holds(path, content)):
            with contextlib.suppress(FileExistsError, FileNotFoundError):  # Another writer won.
                draft.commit()
    finally:
        draft.discard()


def holds(path: Path, content: bytes) -> bool:
    with contextlib.suppress(FileNotFoundError), open_shared(path) as file:
        return file.read() == content
    return False


def open_shared(path: str | Path) -> BinaryIO:
    """Opens a file for reading, unbuffered, in a way that stops nobody from replacing it."""
    if sys.platform == "win32":
        return open(windows_files.open_shared(long_path(path)), "rb", buffering=0)
    return open(path, "rb", buffering=0)


def append(path: str, content: bytes) -> None:
    """To a file that exists. `content` lands whole at its end, whoever else writes."""
    if sys.platform == "win32":  # There, `O_APPEND` seeks and then writes.
        descriptor = windows_files.open_at_end_alone(path)
    else:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    with open(descriptor, "wb", buffering=0) as file:
        file.write(content)


def delete(path: Path) -> None:
    if sys.platform == "win32":
        return windows_files.patiently(lambda: path.unlink(missing_ok=True))
    return path.unlink(missing_ok=True)


def _add_name(old: Path, new: Path) -> None:
    """It replaces no file. The old name may stay."""
    if sys.platform == "win32":
        return windows_files.rename(old, new)
    return os.rename(old, new) if old.is_dir() else os.link(old, new)


def publish(draft: Path, path: Path) -> None:
    """Gives a file or a folder its name, unless another process has been faster."""
    try:
        _add_name(draft, path)
    except OSError:
        if not os.path.lexists(path):
            raise


def replace_files(drafts: Mapping[Path, Path]) -> None:
    """Renames each draft to its key, in order. Sessions that have an old file mapped go on."""
    if sys.platform == "win32":
        windows_files.replace_all(drafts)
    else:
        for path, draft in drafts.items():
            draft.replace(path)


def require_unlocked(path: str | Path, in_place: bool = False) -> None:
    """Raises OSError if another program stops this file from being replaced, or overwritten."""
    if sys.platform == "win32" and os.path.isfile(spelled := long_path(path)):
        access = windows_files.WRITE if in_place else windows_files.DELETE
        os.close(windows_files.open_shared(spelled, access))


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
    with open_shared(path) as file:
        is_empty = os.fstat(file.fileno()).st_size == 0
        return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
