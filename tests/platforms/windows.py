"""Runs Windows' own CPython under Wine: `python -m tests.platforms.windows -m pytest ARGUMENTS`."""

import os
import subprocess
import sys

from nxrt.abi.stub import pe
from tests.abi.process import ROOT
from tests.platforms import guests

_TOOLS = "build hypothesis ipykernel lief mpmath nbclient pip pytest pytest-xdist"
_RUNTIMES = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1"


def _random_library():
    """Wheels written in Rust import `ProcessPrng`, which Wine 8 lacks. This DLL forwards it."""
    end = pe._EXPORTS + len(pe._exports({"ProcessPrng": 0}))
    return pe._image({}, pe._exports({"ProcessPrng": end}) + b"advapi32.SystemFunction036\0")


def python_command(*arguments):
    """The command line and its environment."""
    guests.require("wine")
    folder = guests.install("win-64", "x86_64-pc-windows-msvc", *_TOOLS.split()).resolve()
    compiler = guests.from_conda("win-64", "gcc", "m2w64-gcc").resolve() / "Library/mingw-w64/bin"
    environment = os.environ | {
        "LC_ALL": "C.UTF-8",  # Of the host's file names. Windows' code page is then 1252.
        "PYTHONPATH": f"Z:{ROOT}",
        "WINEDEBUG": "-all",
        # No offer to install .NET or a browser, no debugger, and Microsoft's own C and C++.
        "WINEDLLOVERRIDES": f"mscoree,mshtml,winedbg.exe=;{_RUNTIMES}=n,b",
        "WINEPATH": f"Z:{folder}/python;Z:{folder}/python/Library/bin;Z:{compiler}",
        "WINEPREFIX": str(folder / "prefix"),
    }
    if not (library := folder / "python/bcryptprimitives.dll").exists():
        guests.assert_succeeds(["wine", "winecfg", "-v", "win10"], environment)
        (folder / "python/Lib/site-packages").mkdir(exist_ok=True)
        (folder / "python/Lib/site-packages/guest.pth").write_text("../../../site\n")
        library.write_bytes(_random_library())
    # Windows has a commit limit. Wine would grant terabytes, and fill memory with their tables.
    limited = "prlimit", f"--as={64 << 30}"
    return [*limited, "wine", folder / "python/python.exe", *arguments], environment


if __name__ == "__main__":
    command, environment = python_command(*sys.argv[1:])
    # Under Wine 8, Python cannot start with a file of the host's as a standard stream.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, bufsize=0, **streams) as python:
        while text := python.stdout.read(4096):
            os.write(1, text)
    sys.exit(python.returncode)
