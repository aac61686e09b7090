"""Runs pytest in a Python for aarch64 under qemu: `python -m tests.platforms.aarch64 ARGUMENTS`.

`QEMU_CPU` chooses the processor: neoverse-n1, the default, has `sdot`, and cortex-a57 lacks it.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.platforms import guests

DEFAULT_CPU = "neoverse-n1"
LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")
_PARTS = {"neoverse-n1": 0xD0C, "cortex-a57": 0xD07}
_PROCESSOR = """processor\t: {number}
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: {part:#x}
CPU revision\t: 1

"""


def _overlay(folder, cpu):
    """Files that qemu shows in place of the host's. ORT crashes on an x86 /proc/cpuinfo."""
    assert (LIBRARIES / "libstdc++.so.6").exists(), "install libstdc++6-arm64-cross"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "proc").mkdir(parents=True)
    entries = (_PROCESSOR.format(number=n, part=_PARTS[cpu]) for n in range(os.cpu_count()))
    (folder / "proc/cpuinfo").write_text("".join(entries))
    (folder / "lib").symlink_to(LIBRARIES)
    return folder


def python_command(*arguments, cpu=DEFAULT_CPU):
    """The command line and its environment."""
    guests.require("qemu-aarch64")
    folder = guests.install("linux-aarch64", "aarch64-manylinux_2_28", "pytest", "mpmath")
    environment = os.environ | {
        "QEMU_CPU": cpu,
        "PYTHONPATH": str(folder / "site"),
        "NXRT_CPU": "",
    }
    python = ["qemu-aarch64", "-L", _overlay(folder / cpu, cpu), folder / "python/bin/python"]
    return [*python, *arguments], environment


def pytest_command(*arguments, cpu=DEFAULT_CPU):
    options = ["-p", "tests.platforms.cross", "-p", "no:cacheprovider", "--assert=plain"]
    command, environment = python_command("-m", "pytest", *options, *arguments, cpu=cpu)
    extra = {"NATIVE_PYTHON": sys.executable, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return command, environment | extra


if __name__ == "__main__":
    command, environment = pytest_command(*sys.argv[1:], cpu=os.getenv("QEMU_CPU", DEFAULT_CPU))
    sys.exit(subprocess.call(command, env=environment))
