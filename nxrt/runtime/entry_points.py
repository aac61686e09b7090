"""Describes the C functions of the native executor, which are built and cached as kernels."""

from typing import Annotated

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, InOut, Size, Spec
from nxrt.program import Kernel
from nxrt.target import Target


class Compute(Spec):
    """What ORT calls to run a partition."""

    framed = False
    this: Size
    state: Annotated[InOut, DType.int64]
    context: Size

    def build(self, target: Target) -> Function:
        from nxrt.runtime.executor import compute

        return compute


class ComputeOnGpu(Compute):
    def build(self, target: Target) -> Function:
        from nxrt.runtime.executor.gpu import compute

        return compute


class RunTask(Spec):
    """What ORT's threads call, once for each task of a wave."""

    framed = False
    wave: Annotated[InOut, DType.int64]
    task: Size

    def build(self, target: Target) -> Function:
        from nxrt.runtime.executor import run_task

        return run_task


EXECUTOR = Compute.unbound().kernel(), RunTask.unbound().kernel()
GPU_EXECUTOR: tuple[Kernel, ...] = (ComputeOnGpu.unbound().kernel(),)
