"""The checks of speed on the GPU. The mock's times are held to no target."""

import statistics
import time
from collections.abc import Callable

import numpy as np

import nxrt
from benchmarks.workload import Array
from nxrt.tools.bench import Method, Speedup
from nxrt.tools.report.wording import counted, duration
from scripts.validate_cuda.engines import MODES, Nxrt, PyTorch, first_gpu
from scripts.validate_cuda.job import Job
from scripts.validate_cuda.models import MODELS, Model, chain
from scripts.validate_cuda.values import expected_of, report_agreement

TARGETS = {"a copy": 0.8, "eager": 1.0, "compiled": None}
"""nxrt's least speed, as a share of each rival's."""
_CHAIN_REPEATS = 16
"""Of the chain's input. That makes 1 GiB, beside which caches and the time of a call are small."""
_METHOD = Method(burst_seconds=0.04)
_REHEARSAL = Method(rounds=2, burst_seconds=0, warm_up_seconds=0)

Run = Callable[[], object]


def against_copy(job: Job) -> None:
    model = chain(job.is_mock)
    [(piece_label, piece)] = model.inputs()
    x, expected = np.tile(piece, _CHAIN_REPEATS), expected_of(model, piece)
    label, ours = f"{x.size} floats", Nxrt(job, model).load(x, x.shape)
    report_agreement(job, f"{label}, the last of them", ours.output()[-piece.size :], expected)
    _profile(job, piece_label, model, piece)
    pytorch = PyTorch(job, model)
    race(job, label, "a copy", ours.run, pytorch.copy(x), pytorch.synchronize, 2 * x.nbytes)


def against_pytorch(job: Job, name: str) -> None:
    """What is likeliest to run out of time comes last."""
    model = MODELS[name](job.is_mock)
    engine, cases = Nxrt(job, model), []
    for label, x in model.inputs():
        expected = expected_of(model, x)
        ours = engine.load(x, expected.shape)
        report_agreement(job, f"{label} values", ours.output(), expected)
        _profile(job, label, model, x)
        cases.append((label, x, expected, ours))
    pytorch = PyTorch(job, model)
    for mode in MODES:
        for label, x, expected, ours in cases:
            with job.attempting(f"{label} against {mode}"):
                theirs = pytorch.load(x, mode)
                report_agreement(job, f"{label} {mode} values", theirs.output(), expected)
                race(job, label, mode, ours.run, theirs.run, pytorch.synchronize)


def race(
    job: Job, label: str, rival: str, ours: Run, theirs: Run, wait: Run, traffic: int = 0
) -> None:
    """The two take turns in short bursts. `traffic` is the bytes that a run reads and writes."""
    method, runs = _REHEARSAL if job.is_mock else _METHOD, (ours, theirs)
    for run in runs:
        _burst(run, wait, method.warm_up_seconds)
    rounds = [[_burst(x, wait, method.burst_seconds) for x in runs] for _ in range(method.rounds)]
    times = list(zip(*rounds, strict=True))
    speedup, target = Speedup.of(*times), TARGETS[rival]
    seconds, rival_seconds = map(statistics.median, times)
    text = f"{duration(seconds)} against {duration(rival_seconds)}: {speedup.median:.2f}× its speed"
    text += f" ({speedup.low:.2f}–{speedup.high:.2f})"
    text += f", {traffic / seconds / 1e9:.0f} GB/s" if traffic else ""
    text += f", and the target is {target}×" if target else ""
    passed = job.is_mock or not target or speedup.median >= target
    figures = {"seconds": seconds, "rival_seconds": rival_seconds, "speedup": speedup.median}
    job.report(f"{label} against {rival}", passed, text, **figures)


def _burst(run: Run, wait: Run, seconds: float) -> float:
    """The median time from a call until the GPU is idle."""
    wait()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _profile(job: Job, label: str, model: Model, x: Array) -> None:
    with job.attempting(part := f"{label} profile"):
        options = {"device": "cuda", "device_id": first_gpu(job).ordinal}
        found = nxrt.profile(model.onnx, {"x": x}, threads=1, runs=5, **options)
        print(found)
        slowest = max(found.steps, key=lambda step: step.seconds)
        text = f"{counted(len(found.steps), 'step')}, of which {slowest.name} takes the longest"
        job.report(part, True, text, profile=found.to_dict())
