"""This process's resident memory in bytes, as Linux counts it."""

from pathlib import Path


def resident() -> int:
    return _status_bytes("VmRSS")


def peak() -> int:
    """The most that was resident since `reset_peak`."""
    return _status_bytes("VmHWM")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _status_bytes(key: str) -> int:
    kibibytes = Path("/proc/self/status").read_text().partition(f"\n{key}:")[2].split()[0]
    return int(kibibytes) * 1024
