"""The native `Compute`: interprets a variant's bytecode, and runs its waves on ORT's threads.

It takes no GIL, except to report an event to Python. All of it is traced: a Python statement here
runs once, to emit machine code. docs/vector-language.md explains `when`, `loop` and the rest.
"""

from __future__ import annotations

from nxrt.bytecode import Event, State, Variant
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.native import load_acquire
from nxrt.kernels.dsl.values import Pointer, Value, Variable, branch, repeat_while
from nxrt.runtime.entry_points import Compute, RunTask
from nxrt.runtime.executor import waves
from nxrt.runtime.executor.interpreter import Interpreter
from nxrt.runtime.executor.run import Run, words_at


@lanewise
def _compute(state: Pointer, context: Value) -> Value:
    """Runs the first variant whose guards hold. If there is none, Python compiles another."""
    run = Run(state, context)
    inputs = run.read_inputs()
    following = Variable(load_acquire(state + State.FIRST_VARIANT))
    event, ended = Variable(run.word(Event.NO_VARIANT)), Variable(run.word(0))
    with (
        repeat_while(lambda: run.is_ok & (ended.value == 0)),
        branch(following.value != 0, likely=True) as (try_variant, ask),
    ):
        with try_variant:
            variant = words_at(following.value)
            following.value = load_acquire(variant + Variant.NEXT)
            ended.value = Interpreter(run, inputs, variant).interpret()
        with ask:
            run.report(event.value, inputs)
            following.value = load_acquire(state + State.FIRST_VARIANT)
            event.value = run.word(Event.STILL_NO_VARIANT)
    return run.finish()


def compute(args: Compute) -> int:
    return _compute(args.state, args.context)


def run_task(args: RunTask) -> int:
    waves.run_task(args.wave, args.task)
    return 0
