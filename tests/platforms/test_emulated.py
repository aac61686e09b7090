"""nxrt and real ORT on other platforms, under emulation. See docs/platforms.md."""

import os
import platform
import subprocess
import sys

import pytest

from tests.abi.process import ROOT
from tests.platforms import aarch64, as_macos, guests

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for x86"),
]


def test_the_kernels_run_on_aarch64():
    command, environment = aarch64.pytest_command("-v", "tests/platforms/test_kernels.py")
    output = guests.assert_succeeds(command, environment)
    for level in ("armv8-a", "armv8-a-dotprod"):
        assert f"test_an_integer_product[{level}] PASSED" in output


def test_the_kernels_for_macos_run_on_aarch64():
    options = "-v", "-p", as_macos.__name__, "-k", "dotprod", "tests/platforms/test_kernels.py"
    output = guests.assert_succeeds(*aarch64.pytest_command(*options))
    assert f"kernels: {as_macos.TRIPLE}" in output
    assert "test_an_integer_product[armv8-a-dotprod] PASSED" in output


def test_a_plain_install_compiles_on_aarch64(tmp_path):
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode"]
    subprocess.run([*install, "--no-deps", "--target", site := tmp_path / "site", ROOT], check=True)
    command, environment = aarch64.python_command("tests/platforms/plain_install.py")
    environment["PYTHONPATH"] += f"{os.pathsep}{site}"
    environment["NXRT_CACHE_DIR"] = str(tmp_path / "cache")
    assert f"aarch64 {site}/nxrt/__init__.py" in guests.assert_succeeds(command, environment)
