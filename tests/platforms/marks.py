"""Marks for tests that some systems cannot run. Each says why."""

import importlib.util
import os

import pytest

from nxrt.system import IS_LINUX, IS_WINDOWS


def only_on_linux(reason):
    return pytest.mark.skipif(not IS_LINUX, reason=reason)


def not_on_windows(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=reason)


needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
needs_cuda_extra = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="it needs the cuda extra, which macOS lacks"
)


def only_on_windows(reason):
    return pytest.mark.skipif(not IS_WINDOWS, reason=reason)
