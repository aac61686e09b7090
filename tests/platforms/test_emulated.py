"""nxrt and real ORT on other platforms, under emulation. See docs/platforms.md."""

import platform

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
