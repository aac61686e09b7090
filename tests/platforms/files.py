"""Sets and reads the state of files as each system has it, and by other calls than nxrt's."""

import ctypes
import os
import re
import stat
from pathlib import Path

import psutil
import pytest

from nxrt.system import IS_LINUX, IS_WINDOWS


def symlink(link, target):
    """Skips the rest of the test where no link can be made."""
    try:
        os.symlink(target, link)
    except OSError:
        if not IS_WINDOWS:
            raise
    if not os.path.lexists(link):  # Wine only pretends.
        pytest.skip("on Windows, symbolic links need a privilege, and Wine 8 has none")


def set_access(path, sddl):
    advapi, descriptor = ctypes.windll.advapi32, ctypes.c_void_p()
    parse = advapi.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse(sddl, 1, ctypes.byref(descriptor), None)
    assert advapi.SetFileSecurityW(str(path), 4, descriptor)


def security_of(path):
    advapi, descriptor = ctypes.windll.advapi32, ctypes.create_string_buffer(1 << 16)
    size, text = ctypes.c_int(), ctypes.c_wchar_p()
    assert advapi.GetFileSecurityW(str(path), 5, descriptor, len(descriptor), ctypes.byref(size))
    spell = advapi.ConvertSecurityDescriptorToStringSecurityDescriptorW
    assert spell(descriptor, 1, 5, ctypes.byref(text), None)
    return text.value


def let_everyone(verb, path):
    """Lets all users "read" or "write"."""
    if IS_WINDOWS:
        kept = "".join(re.findall(r"\(.*?\)", security_of(path)))
        set_access(path, f"D:P{kept}(A;OICI;{'FA' if verb == 'write' else 'FR'};;;WD)")
    else:
        Path(path).chmod(0o777 if verb == "write" else 0o755)


def is_private(path):
    if IS_WINDOWS:  # One account at most, besides the system and the administrators.
        accounts = set(re.findall(r";([^;]*)\)", security_of(path))) - {"SY", "BA"}
        return len(accounts) == 1 and re.fullmatch("LA|S-1-5-21-.*", *accounts) is not None
    return stat.S_IMODE(os.stat(path).st_mode) == (0o700 if os.path.isdir(path) else 0o600)


def is_mapped(path):
    """Whether this process maps the file, read-only and shared."""
    if IS_WINDOWS:  # It cannot be cut short then.
        try:
            with open(path, "r+b") as file:
                content = file.read()
                file.truncate(0)
                file.seek(0)
                file.write(content)
        except OSError:
            return True
        return False
    if not IS_LINUX:  # psutil lists no mappings there, but a mapping keeps its file open.
        return any(x.path == os.path.realpath(path) for x in psutil.Process().open_files())
    maps = psutil.Process().memory_maps(grouped=False)
    return any(x.path.startswith(str(path)) and x.perms == "r--s" for x in maps)
