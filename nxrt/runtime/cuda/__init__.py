"""Finds the GPUs that the CUDA provider can use. This imports neither Numba nor the compiler."""

from __future__ import annotations

import functools
import os

from nxrt.abi.backend import CUDA_EP_NAME
from nxrt.errors import NxrtError
from nxrt.jit.cuda import toolkit
from nxrt.runtime.cuda.device import Device
from nxrt.runtime.cuda.hardware import find_hardware
from nxrt.runtime.cuda.simulated import SimulatedDevice

EP_NAME = CUDA_EP_NAME


def devices() -> tuple[Device, ...]:
    """No devices unless everything that they need is there."""
    return _search()[0] if toolkit.is_installed() else ()


def missing() -> list[str]:
    """What keeps the CUDA provider from offering a device: nothing, if it offers one."""
    problems = [f"numba-cuda is not installed: {toolkit.INSTALL}"] * (not toolkit.is_installed())
    return problems + list(_search()[1])


def _is_set(variable: str) -> bool:
    """As Numba reads its switches."""
    try:
        return int(os.environ.get(variable, "0")) != 0
    except ValueError:
        return False


@functools.cache
def _search() -> tuple[tuple[Device, ...], tuple[str, ...]]:
    if _is_set("NUMBA_DISABLE_CUDA"):
        return (), ("CUDA is turned off by NUMBA_DISABLE_CUDA",)
    if _is_set("NUMBA_ENABLE_CUDASIM"):
        return (SimulatedDevice(),), ()
    try:
        return find_hardware(), ()
    except NxrtError as error:
        return (), (str(error),)
