"""Where nxrt keeps files between runs."""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path

DRAFT_SUFFIX = ".tmp"


def cache_folder() -> Path:
    """The user's cache folder, created with mode 0700. `NXRT_CACHE_DIR` overrides its place.

    Raises OSError if it cannot be created, or if other users could plant code in it.
    """
    folder = Path(os.path.realpath(os.environ.get("NXRT_CACHE_DIR") or _default_folder()))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Windows has no such modes, and keeps a user's application data private.
    if sys.platform != "win32" and _others_can_write(folder.stat()):
        raise PermissionError(f"other users can write to the cache folder {folder}")
    return folder


def config_folder() -> Path:
    """The user's configuration folder, which may not exist. `NXRT_CONFIG_DIR` overrides it."""
    if chosen := os.environ.get("NXRT_CONFIG_DIR"):
        return Path(chosen)
    import platformdirs

    folder = platformdirs.user_config_path("nxrt")
    if not folder.is_absolute():  # The working folder may hold a stranger's files.
        raise FileNotFoundError(f"the configuration folder {folder} is no absolute path")
    return folder


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Other processes see the old file or the new one, and never half of either."""
    draft = path.with_name(f"{os.urandom(8).hex()}{DRAFT_SUFFIX}")
    try:
        draft.touch(mode)
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _default_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("nxrt")


def _others_can_write(status: os.stat_result) -> bool:
    # With a umask of 002, folders are writable by a group that holds their owner alone.
    shared_group = status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid()
    foreign_owner = status.st_uid not in (os.geteuid(), 0)
    return bool(status.st_mode & stat.S_IWOTH or shared_group or foreign_owner)
