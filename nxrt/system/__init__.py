"""Every call to the operating system that differs between Linux, Windows and macOS.

Importing it works on any system, so that a refusal is a clear one.
"""

import ctypes
import sys
from typing import Any

IS_LINUX, IS_WINDOWS = sys.platform == "linux", sys.platform == "win32"
libc: Any = ctypes.CDLL(None, use_errno=True) if IS_LINUX else None
libc_with_gil: Any = ctypes.PyDLL(None) if IS_LINUX else None
