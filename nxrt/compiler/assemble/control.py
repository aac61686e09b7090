"""Marks the launches that the assembler treats specially: control flow, and plain copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nxrt.compiler.fusion.scalars import Load
from nxrt.compiler.fusion.steps import CallStep, LoopStep, Step
from nxrt.compiler.launch import Launch, Nested, Wave
from nxrt.primitives.control import Control
from nxrt.primitives.tensor import Tensor


def annotate(launch: Launch, step: Step, plan: Callable[[Sequence[Tensor]], list[Wave]]) -> Launch:
    """`plan` compiles each body of an If, Loop or Scan as if it were a partition."""
    if isinstance(step, CallStep) and isinstance(control := step.call, Control):
        launch.nested = Nested(control, tuple(plan(body.outputs) for body in control.bodies))
    elif isinstance(step, LoopStep) and isinstance(value := step.store.value, Load):
        source, target = value.buffer, step.store.buffer
        stays = not value.operands and value.position == step.store.position
        if stays and (source.kind, target.kind) == ("input", "output"):
            launch.copied_input = source.position, target.position
    return launch
