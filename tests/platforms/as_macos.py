"""Makes the Arm levels those of macOS. As a pytest plugin, it runs that code on Arm Linux."""

from dataclasses import replace

import pytest

from nxrt import target
from nxrt.system import native

TRIPLE = native._MACOS_ARM
_DARWINS_NUMBERS = """
declare i64 @mmap(ptr, i64, i64, i64, i64, i64)
declare i64 @clock_gettime(i64, ptr)

define i64 @nxrt_clock_gettime(i64 %clock, ptr %time) {
    %linux = xor i64 %clock, 9  ; The clock is 8 there, and 1 here.
    %error = call i64 @clock_gettime(i64 %linux, ptr %time)
    ret i64 %error
}

define i64 @nxrt_mmap(ptr %hint, i64 %size, i64 %access, i64 %flags, i64 %file, i64 %offset) {
    %linux = xor i64 %flags, u0x1020  ; MAP_ANONYMOUS is 0x1000 there, and 0x20 here.
    %pages = call i64 @mmap(ptr %hint, i64 %size, i64 %access, i64 %linux, i64 %file, i64 %offset)
    ret i64 %pages
}
"""


def retarget(monkeypatch):
    for name, level in target.LEVELS.items():
        if level.triple == native.ARM_TRIPLE:
            monkeypatch.setitem(target.LEVELS, name, replace(level, triple=TRIPLE))


def pytest_configure():
    retarget(for_good := pytest.MonkeyPatch())
    for_good.setattr(target, "_ARM", TRIPLE)
    for_good.setattr(native, "STAND_INS", _DARWINS_NUMBERS)
    for_good.setattr(native, "LINKER_DROPS_UNDERSCORE", True)


def pytest_report_header():
    return f"kernels: {target.host().triple}"
