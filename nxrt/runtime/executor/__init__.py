"""The native `Compute`: interprets a variant's bytecode, and runs its waves on ORT's threads.

It takes no GIL, except to report an event to Python. All of it is traced: a Python statement here
runs once, to emit machine code. docs/vector-language.md explains `when`, `loop` and the rest.
"""

from __future__ import annotations

from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Pointer, Value
from nxrt.runtime.entry_points import Compute, RunTask
from nxrt.runtime.executor import waves
from nxrt.runtime.executor.interpreter import Interpreter, run_variants
from nxrt.runtime.executor.run import Run


@lanewise
def _compute(state: Pointer, context: Value) -> Value:
    return run_variants(Run(state, context), Interpreter)


def compute(args: Compute) -> int:
    return _compute(args.state, args.context)


def run_task(args: RunTask) -> int:
    waves.run_task(args.wave, args.task)
    return 0
