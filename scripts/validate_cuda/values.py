"""The checks of values, against ORT's CPU provider."""

import platform
import re
from importlib import metadata

import numpy as np

from benchmarks.workload import Array
from nxrt.tools.bench.accuracy import strict_error, tolerance_of
from scripts.validate_cuda.engines import MODES, Nxrt, PyTorch, first_gpu
from scripts.validate_cuda.job import Job
from scripts.validate_cuda.models import MODELS, Model, chain
from tests.support import on_ort

_TELLING_PACKAGES = re.compile(r"numba|llvmlite|numpy$|onnx(runtime)?$|torch$|cuda.|nvidia.nv[vj]")


def expected_of(model: Model, x: Array) -> Array:
    [y] = on_ort(model.onnx, {"x": x})
    assert np.isfinite(y).all() and y.any(), "the model's result would agree with a wrong one"
    return y


def report_agreement(job: Job, part: str, actual: Array, expected: Array) -> None:
    """The L2 error would hide one wrong element among millions, so the worst one counts too."""
    l2 = strict_error(actual, expected)
    worst = float(abs(actual - expected).max() / abs(expected).max())
    passed = all(error <= tolerance_of("float32") for error in (l2, worst))
    job.report(part, passed, f"relative error {l2:.1e} in L2, {worst:.1e} at worst")


def smoke(job: Job) -> None:
    names = sorted({x.name for x in metadata.distributions() if _TELLING_PACKAGES.match(x.name)})
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in names)
    job.report("versions", True, f"Python {platform.python_version()}, {versions}")
    gpu = first_gpu(job)
    job.report("GPU", True, "{}, compute capability {}.{}".format(gpu.name, *gpu.capability))
    _compare(job, chain(is_small=True))


def of_nxrt(job: Job, name: str) -> None:
    _compare(job, MODELS[name](job.is_mock))


def _compare(job: Job, model: Model) -> None:
    nxrt = Nxrt(job, model)
    for label, x in model.inputs():
        expected = expected_of(model, x)
        report_agreement(job, f"{label} from the host", *nxrt.session.run(None, {"x": x}), expected)
        report_agreement(job, f"{label} bound", nxrt.load(x, expected.shape).output(), expected)


def of_pytorch(job: Job, name: str) -> None:
    model = MODELS[name](job.is_mock)
    pytorch = PyTorch(job, model)
    for mode in MODES:
        for label, x in model.inputs():
            with job.attempting(part := f"{label} {mode}"):
                report_agreement(job, part, pytorch.load(x, mode).output(), expected_of(model, x))
