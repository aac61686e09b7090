"""Runs a wave as one `ParallelFor`. A task is a range of one job's items.

tasks = items * cycles / TASK_CYCLES, for each job: at least 1, at most TASKS_PER_CORE a core
task t calls kernel(frame, items * t // tasks, items * (t + 1) // tasks)
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nxrt.bytecode import Event, Job, State
from nxrt.kernels.dsl.arithmetic import minimum
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.native import address_of, call, checked_multiply, store_release
from nxrt.kernels.dsl.values import (
    Pointer,
    Value,
    Variable,
    branch,
    loop,
    repeat_while,
    when,
    where,
)
from nxrt.runtime.executor.run import Run, words_at

TASK_CYCLES = 8000
"""The least work worth handing to another thread."""
TASKS_PER_CORE = 32


@lanewise
def run_task(wave: Pointer, task: Value) -> None:
    rest, address = Variable(task), Variable(address_of(wave + 1))
    with repeat_while(lambda: rest.value >= load(words_at(address.value) + Job.TASKS)):
        rest.value -= load(words_at(address.value) + Job.TASKS)
        address.value += 8 * Job.WORDS
    job = words_at(address.value)
    items, tasks = load(job + Job.ITEMS), load(job + Job.TASKS)
    start, stop = items * rest.value // tasks, items * (rest.value + 1) // tasks
    error = call(load(job + Job.FUNCTION), load(job + Job.FRAME), start, stop)
    with when(error != 0, likely=False):
        store_release(job + Job.ERROR, error)


@contextmanager
def each_job(wave: Pointer) -> Iterator[Pointer]:
    with loop(0, load(wave)) as position:
        yield wave + 1 + position * Job.WORDS


def _count_tasks(wave: Pointer, cores: Value) -> tuple[Value, Value]:
    """Set each job's number of tasks. Gives their total, and how many are worth a thread."""
    total, shares = Variable(cores.constant(0)), Variable(cores.constant(0))
    with each_job(wave) as job:
        items = load(job + Job.ITEMS)
        work, overflowed = checked_multiply(items, load(job + Job.CYCLES))
        tasks = minimum(where(overflowed, items, work // TASK_CYCLES), cores * TASKS_PER_CORE)
        shares.value += minimum(tasks, items)
        even = where(tasks > cores, tasks - tasks % cores, where(tasks > 0, tasks, 1))
        store(job + Job.TASKS, minimum(even, items))
        total.value += load(job + Job.TASKS)
    return total.value, shares.value


def launch(run: Run, variant: Pointer, wave: Pointer) -> None:
    total, shares = _count_tasks(wave, load(run.state + State.CORES))
    function = load(run.state + State.RUN_TASK)
    with branch(shares > 1) as (threaded, alone):
        with threaded:
            run.attempt(State.KernelContext_ParallelFor, run.context, function, total, 0, wave)
        with alone, loop(0, total) as task:
            call(function, wave, task)
    with each_job(wave) as job, when(load(job + Job.ERROR) != 0, likely=False):
        run.report(Event.KERNEL_FAILED, variant, load(job + Job.NUMBER), load(job + Job.ERROR))
