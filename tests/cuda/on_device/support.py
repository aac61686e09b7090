"""Runs models on the CUDA provider, and proves that it ran them."""

import os

import onnxruntime as ort
import pytest

import nxrt
from nxrt.abi.gpu.backend import NVIDIA
from nxrt.jit.cuda.cache import entry_in
from nxrt.runtime import cuda
from tests.comparison import Expected
from tests.support import assert_close, assignment, on_ort, session_options

IS_SIMULATED = os.environ["NXRT_TEST_GPU"] == "simulator"
SLOW = [] if IS_SIMULATED else [pytest.mark.slow]
thorough = SLOW[0] if SLOW else lambda test: test
"""Leaves a test to the slow run, except on the simulator, which compiles nothing."""
on_the_mock = pytest.mark.skipif(
    os.environ["NXRT_TEST_GPU"] != "mock", reason="only the mock counts a kernel's loads and stores"
)


def sized(simulated, real):
    """Either size passes the edge of a tile or a block of its device."""
    return simulated if IS_SIMULATED else real


def cuda_session(model, optimize=False, **options):
    session = nxrt.session(
        model, session_options(1, optimize), device="cuda", strict=True, **options
    )
    assert list(assignment(session)) == [cuda.EP_NAME]
    return session


def planned(model, **options):
    """A session, and the partitions of its provider."""
    providers = []
    with nxrt.ep.sessions.intercepted(lambda provider: providers.append(provider) or provider):
        session = cuda_session(model, **options)
    return session, providers[0].partitions


def kernel_names(partitions):
    kernels = (x for each in partitions for x in each.variants[0].program.kernels.values())
    return [entry_in(x).removeprefix("nxrt_") if isinstance(x, str) else x.name for x in kernels]


def check(model, *feed_sets, oracle=on_ort, tolerance=None, terms=0, **options):
    """Compares each run with the oracle, and gives the names of the kernels."""
    assert feed_sets
    session, partitions = planned(model, **options)
    for feeds in feed_sets:
        assert_close(session.run(None, feeds), Expected(oracle, model, feeds), tolerance, terms)
    return kernel_names(partitions) if all(x.variants for x in partitions) else []


def on_gpu(array, device_id=0):
    nxrt.register()
    return ort.OrtValue.ortvalue_from_numpy(array, "gpu", device_id, NVIDIA)
