"""Files and folders that are one user's own: by their modes, or on Windows by access lists."""

from __future__ import annotations

import os
import re
import stat
import sys
from pathlib import Path

if sys.platform == "win32":
    from nxrt.system import windows_files

_HARMLESS_ACCOUNT = r"SY|BA|OW|CO|AC|S-1-15-[-0-9]+"
"""The system, administrators, the owner, and sandboxes, which get no more than their user has."""
_READING_RIGHTS = r"(FR|FX|GR|GX|RC|CC|SW|WP|LO)*"
_READING_MASK = 0xA012_00A9
_ENTRY = r"\((\w+);\w*;(\w*);[-\w]*;[-\w]*;([-\w]+)"


def account() -> str:
    if sys.platform == "win32":
        return windows_files.user()
    return str(os.geteuid())


def make_private_folder(folder: Path) -> None:
    """Makes the parents too, as ordinary folders. One that exists is left as it is."""
    if sys.platform != "win32":
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    elif not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            windows_files.create_private_folder(str(folder))
        except FileExistsError:
            if not folder.is_dir():
                raise


def create_file(path: str, flags: int, mode: int = 0o600) -> int:
    """An opener for `open(path, "xb")`. A mode that excludes other users does so on Windows too."""
    if sys.platform == "win32" and not mode & 0o077:
        return windows_files.create_private_file(path)
    return os.open(path, flags, mode)


def others_have_access(file: int | Path) -> bool:
    """Of an open file's descriptor, or of a path, whose link is not followed."""
    if sys.platform == "win32":
        found = windows_files.security_of(file if isinstance(file, int) else str(file))
        return admits_others(found, account(), may_read=False)
    status = os.fstat(file) if isinstance(file, int) else file.lstat()
    return bool(status.st_mode & 0o077) or status.st_uid not in (os.geteuid(), 0)


def others_can_write(folder: Path) -> bool:
    if sys.platform == "win32":
        found = windows_files.security_of(str(folder))
        return admits_others(found, account(), may_read=True)
    status = folder.stat()
    # With a umask of 002, folders are writable by a group that holds their owner alone.
    shared_group = status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid()
    foreign_owner = status.st_uid not in (os.geteuid(), 0)
    return bool(status.st_mode & stat.S_IWOTH or shared_group or foreign_owner)


def admits_others(sddl: str, user: str, may_read: bool) -> bool:
    """Whether a Windows security descriptor gives a right to another account than `user`.

    An owner can change the list, and no list at all admits everyone. Denials are not counted on.
    """
    owner, has_list, entries = sddl.removeprefix("O:").partition("D:")
    if not has_list or "NO_ACCESS_CONTROL" in entries or owner not in (user, "SY", "BA"):
        return True
    return any(
        not (kind.endswith("D") or (may_read and _only_reads(rights)))
        for kind, rights, account in re.findall(_ENTRY, entries)
        if account != user and not re.fullmatch(_HARMLESS_ACCOUNT, account)
    )


def _only_reads(rights: str) -> bool:
    if rights.startswith("0x"):
        return not int(rights, 16) & ~_READING_MASK
    return bool(re.fullmatch(_READING_RIGHTS, rights))
