"""Describes the two C functions of the native executor, which are built and cached as kernels."""

from typing import Annotated

from nxrt.dtypes import DType
from nxrt.kernels.specs import InOut, Size, Spec


class Compute(Spec):
    """What ORT calls to run a partition."""

    implementation = "nxrt.runtime.executor:compute"
    is_factory = False
    framed = False
    this: Size
    state: Annotated[InOut, DType.int64]
    context: Size


class RunTask(Spec):
    """What ORT's threads call, once for each task of a wave."""

    implementation = "nxrt.runtime.executor:run_task"
    is_factory = False
    framed = False
    wave: Annotated[InOut, DType.int64]
    task: Size


EXECUTOR = Compute.unbound().kernel(), RunTask.unbound().kernel()
