"""The exceptions that pass between nxrt's layers."""

import platform
import sys


class NxrtError(Exception):
    """A failure whose message is complete: users see it without a traceback."""


class Decline(NxrtError):
    """A node does not lower. The message is the reason."""


class ShapeError(Decline):
    """Shapes or control values break an op's rule."""


def unsupported_platform() -> NxrtError:
    return NxrtError(
        "nxrt runs on 64-bit Linux (x86_64, aarch64), "
        f"and this is {sys.maxsize.bit_length() + 1}-bit {sys.platform} ({platform.machine()})"
    )


def require_linux() -> None:
    """Kernels follow Linux's calling convention, and the executor calls its C library."""
    if sys.platform != "linux":
        raise unsupported_platform()
