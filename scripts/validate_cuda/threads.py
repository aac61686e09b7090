"""Times the CPU provider against ORT's, on a number of threads. It needs no GPU."""

import os
from dataclasses import asdict

from nxrt.system.machine import physical_cores, usable_cpus
from nxrt.tools.bench import Method, Nxrt, Ort, compare
from nxrt.tools.bench.accuracy import tolerance_of
from nxrt.tools.report.wording import counted, duration
from scripts.validate_cuda.job import Job, Unavailable
from scripts.validate_cuda.models import MODELS


def against_ort(job: Job, count: int) -> None:
    """There is no target for speed: a part fails only on an error or a wrong value."""
    if count > usable_cpus():
        raise Unavailable(f"this process may use {counted(usable_cpus(), 'core')}")
    os.environ["NUMBA_DISABLE_CUDA"] = "1"  # Or each worker would start the driver.
    seconds = 0.0 if job.is_mock else 0.08
    method = Method(count, rounds=7, burst_seconds=seconds, warm_up_seconds=2 * seconds)
    for name, build in MODELS.items():
        with job.attempting(name):
            model = build(job.is_mock)
            # A batch of images would take too long on one thread.
            label, x = list(model.inputs())[0 if name == "cnn" else -1]
            ort, ours = compare(model.onnx, {"x": x}, [Ort(), Nxrt({"strict": "1"})], method)
            if failure := ort.failure or ours.failure:
                raise RuntimeError(failure)
            speedup = ours.speedup
            job.report(
                f"{name}, {label}",
                ours.whole and ours.error <= tolerance_of("float32"),
                f"{duration(ours.seconds)} against {duration(ort.seconds)}: {speedup.median:.2f}× "
                f"its speed ({speedup.low:.2f}–{speedup.high:.2f}), error {ours.error:.1e}",
                nxrt=asdict(ours),
                ort=asdict(ort),
                physical_cores=physical_cores(),
            )
