"""Every call to the operating system that differs between Linux, Windows and macOS.

Importing it works on any system, so that a refusal is a clear one.
"""

import ctypes
import sys
from typing import Any

IS_LINUX, IS_WINDOWS = sys.platform == "linux", sys.platform == "win32"
IS_MACOS = sys.platform == "darwin"
_C_LIBRARY = "ucrtbase" if IS_WINDOWS else None
libc: Any = ctypes.CDLL(_C_LIBRARY, use_errno=True)
libc_with_gil: Any = ctypes.PyDLL(_C_LIBRARY)


def windows_function(library: str, name: str, result: Any, *parameters: Any) -> Any:
    """A function of one of Windows' own libraries, with a prototype that no other code shares."""
    if sys.platform != "win32":
        raise OSError(f"only Windows has {name}")
    prototype = ctypes.WINFUNCTYPE(result, *parameters, use_last_error=True)
    return prototype((name, ctypes.WinDLL(library)))
