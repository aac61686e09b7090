"""A task queue with a barrier between stages, for threads that share one launch.

    while (task := next_task()) >= 0:   # waits until the stage before is complete
        run(task); finish_task()

A waiting thread holds no task, so it may give up, and one thread alone can finish everything.
No barrier can hang, however few threads ORT sends.
"""

from __future__ import annotations

from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.native import load_acquire
from nxrt.kernels.dsl.values import Pointer, Value, Variable, repeat_while, when, where

_PATIENCE = 1 << 18


@lanewise
def next_task(counters: Pointer, per_stage: Value, stages: Value) -> Value:
    """A task to run, or -1 to leave. `counters` are two words that start at zero."""
    task, patience = Variable(stages.constant(-1)), Variable(stages.constant(_PATIENCE))
    with repeat_while(lambda: (task.value < 0) & (patience.value > 0)):
        taken, finished = load_acquire(counters), load_acquire(counters + 1)
        is_over = taken >= per_stage * stages
        patience.value = where(is_over, 0, patience.value - 1)
        with when(~is_over & (finished >= taken - taken % per_stage)):
            builder = counters.builder
            outcome = builder.cmpxchg(
                counters.llvm, taken.llvm, (taken + 1).llvm, "acq_rel", "acquire"
            )
            seen = taken.holding(builder.extract_value(outcome, 0))
            task.value = where(seen == taken, taken, -1)
    return task.value


@lanewise
def finish_task(counters: Pointer) -> None:
    done = counters + 1
    done.builder.atomic_rmw("add", done.llvm, done.llvm.type.pointee(1), "acq_rel")
