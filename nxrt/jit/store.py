"""The kernel cache's folder: checksummed entries, written atomically and bounded in size."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nxrt.system.files import (
    NameLocks,
    cache_folder,
    delete,
    open_shared,
    recent_cache_folder,
    write_atomically,
)
from nxrt.system.forks import after_fork
from nxrt.system.paths import DRAFT_SUFFIX
from nxrt.system.permissions import make_private_folder

LIMIT_BYTES = 256 << 20
_CHECKSUM_BYTES = 32
_ABANDONED_AFTER_SECONDS = 3600
_PATIENCE_SECONDS = 30.0

_locks = NameLocks()
after_fork(_locks.forget)
_is_patient = True
_has_warned = False
_bytes_until_trim = 0


@dataclass(frozen=True)
class Summary:
    folder: Path
    entries: int
    bytes: int
    limit_bytes: int


def _folder() -> Path:
    return cache_folder() / "kernels"


def _checksum(name: str, content: bytes) -> bytes:
    # With the name in it, an entry is worthless under any other.
    return hashlib.sha256(name.encode() + b"\0" + content).digest()


def has(name: str) -> bool:
    try:
        return (recent_cache_folder() / "kernels" / name).exists()
    except OSError:
        return False


def claim(name: str) -> bool:
    """Tells other processes that this one is making an entry. False if one of them is already."""
    try:
        return _locks.acquire(cache_folder() / "locks", name)
    except OSError:  # Nothing could be shared through such a folder.
        return True


def release(name: str) -> None:
    _locks.release(name)


@contextlib.contextmanager
def claimed(name: str) -> Iterator[None]:
    """Waits for another process's claim to end. That process may be stopped, so not for ever."""
    global _is_patient
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        while not claim(name) and _is_patient:
            time.sleep(0.01)
            _is_patient = time.monotonic() < deadline
        yield
    finally:
        release(name)


def read(name: str) -> bytes | None:
    """An entry's content. None if it is missing or damaged."""
    try:
        path = os.path.join(recent_cache_folder(), "kernels", name)
        with open_shared(path) as file:
            entry = file.read()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(name, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write(name: str, content: bytes) -> None:
    """Stores an entry. A failure only slows the next start, so it is logged, and only once."""
    global _has_warned, _bytes_until_trim
    try:
        folder = _folder()
        make_private_folder(folder)
        write_atomically(folder / name, _checksum(name, content) + content)
        _bytes_until_trim -= len(content)
        if _bytes_until_trim < 0:
            _bytes_until_trim = LIMIT_BYTES // 16
            for path in _surplus(LIMIT_BYTES - _bytes_until_trim):
                with contextlib.suppress(OSError):  # On Windows, one that is in use stays.
                    path.unlink()
    except OSError as error:
        if not _has_warned:
            _has_warned = True
            logging.getLogger("nxrt").warning(
                "nxrt cannot write its kernel cache, so every start will compile again (%s). "
                "Set NXRT_CACHE_DIR to a private, writable folder.",
                error,
            )


def _files() -> list[tuple[str, os.stat_result]]:
    """Each file's path and status. Other processes may be deleting them meanwhile."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(_folder()) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file(follow_symlinks=False):
                    found.append((entry.path, entry.stat()))
    return found


def _surplus(room: int) -> Iterator[Path]:
    """All but the most recently used entries that fit, and what killed writers left."""
    abandoned = time.time() - _ABANDONED_AFTER_SECONDS
    for path, status in sorted(_files(), key=lambda file: -file[1].st_mtime_ns):
        if path.endswith(DRAFT_SUFFIX):
            is_spare = status.st_mtime < abandoned
        else:
            room -= status.st_size
            is_spare = room < 0
        if is_spare:
            yield Path(path)


def summary() -> Summary:
    """The cache's size. Like `clear`, it raises OSError if there is no usable folder."""
    sizes = [status.st_size for path, status in _files() if not path.endswith(DRAFT_SUFFIX)]
    return Summary(_folder(), len(sizes), sum(sizes), LIMIT_BYTES)


def clear() -> Summary:
    """Deletes every entry, and tells what there was. Running sessions are not affected."""
    before = summary()
    for path in _surplus(-1):
        delete(path)
    return before
