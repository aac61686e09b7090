"""Plans the bodies of If, Loop and Scan, each as if it were a partition of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nxrt.compiler.fusion.scalars import Load
from nxrt.compiler.fusion.steps import CallStep, LoopStep, Step
from nxrt.compiler.launch import Launch, Nested, Wave
from nxrt.primitives.control import Control
from nxrt.primitives.tensor import Tensor


def annotate(launch: Launch, step: Step, plan: Callable[[Sequence[Tensor]], list[Wave]]) -> Launch:
    """Add what the executor needs beyond a kernel. `plan` is the device's planner."""
    if isinstance(step, CallStep) and isinstance(control := step.call, Control):
        launch.nested = Nested(control, tuple(plan(body.outputs) for body in control.bodies))
    elif isinstance(step, LoopStep) and isinstance(value := step.store.value, Load):
        source, target = value.buffer, step.store.buffer
        stays = not value.operands and value.position == step.store.position
        if stays and (source.kind, target.kind) == ("input", "output"):
            launch.copied_input = source.position, target.position
    return launch
