"""nxrt and real ORT on other platforms, under emulation. See docs/platforms.md."""

import os
import platform
import subprocess

import pytest

from tests.platforms import aarch64, guests

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for x86"),
]


def test_the_kernels_run_on_aarch64():
    command, environment = aarch64.pytest_command("-v", "tests/platforms/test_kernels.py")
    output = guests.assert_succeeds(command, environment)
    for level in ("armv8-a", "armv8-a-dotprod"):
        assert f"test_an_integer_product[{level}] PASSED" in output


def test_windows_loads_the_stub_and_is_refused_clearly(tmp_path):
    guests.require("wine", "wineserver")
    folder = guests.install("win-64", "x86_64-pc-windows-msvc")
    # Its wheel needs bcryptprimitives.dll, which Wine 8 lacks. Nothing here computes a hash.
    (tmp_path / "blake3.py").touch()
    environment = os.environ | {
        "LC_ALL": "C.UTF-8",
        "NXRT_CACHE_DIR": f"Z:{tmp_path}/caché 缓存",
        "PYTHONPATH": f"Z:{tmp_path};Z:{folder}/site",
        "PYTHONUTF8": "1",
        "WINEDEBUG": "-all",
        # No offer to install .NET or a browser, and Python's C library, since Wine's lacks parts.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",
        "WINEPATH": f"Z:{folder}/python/Library/bin",
        "WINEPREFIX": str(folder / "prefix"),
    }
    python = ["wine", folder / "python/python.exe"]
    try:
        guests.assert_succeeds(["wine", "winecfg", "-v", "win10"], environment)
        output = guests.assert_succeeds([*python, "-m", "tests.platforms.on_windows"], environment)
    finally:
        subprocess.run(["wineserver", "--kill"], env=environment, check=False)
    assert output.split()[-1] == "passed"
