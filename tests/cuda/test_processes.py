"""A process finds its GPUs once, so each case here starts one of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.platforms.marks import needs_cuda_extra

ROOT = Path(__file__).parents[2]
PRELUDE = """
import sys
import numpy as np, onnxruntime as ort
import nxrt
from nxrt.runtime import cuda
from tests.support import check, parse, random
model = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")
"""


def python(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if "CUDA" not in k} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("gpu", "selection"),
    [
        ("simulator", "not slow"),
        ("mock", "not slow"),
        pytest.param("mock", "slow", marks=pytest.mark.slow),
    ],
)
@needs_cuda_extra
def test_on_device(gpu, selection):
    tests = "-m", "pytest", "-q", "--tb=short", "-m", selection, "tests/cuda/on_device"
    result = python(*tests, NXRT_TEST_GPU=gpu)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("setup", "variables", "message"),
    [
        ("sys.modules['numba_cuda'] = None", {"NUMBA_ENABLE_CUDASIM": "1"}, "numba-cuda is not"),
        (
            "from nxrt.system import libraries; libraries.CUDA_DRIVER = 'libabsent.so'",
            {},
            "the NVIDIA driver is not installed",
        ),
        ("", {"NUMBA_DISABLE_CUDA": "1"}, "turned off by NUMBA_DISABLE_CUDA"),
    ],
    ids=["no extra", "no driver", "turned off"],
)
def test_without_what_it_needs_no_device_is_offered(setup, variables, message):
    script = f"""{PRELUDE}\n{setup}
check(model, {{"x": random(3)}})
assert cuda.EP_NAME not in [device.ep_name for device in ort.get_ep_devices()]
assert "numba.cuda" not in sys.modules
nxrt.session(model, device="cuda")
"""
    last_line = python("-c", script, **variables).stderr.splitlines()[-1]
    assert "NxrtError: there is no CUDA device" in last_line
    assert message in last_line


@needs_cuda_extra
def test_exit_is_clean_with_sessions_values_and_streams_alive():
    script = f"""{PRELUDE}
from tests.cuda.mock.driver import Gpu, MockDriver
MockDriver([Gpu()]).install()
session = nxrt.session(model, device="cuda", strict=True)
print(session.run(None, {{"x": np.ones(1, np.float32)}})[0])
value = ort.OrtValue.ortvalue_from_numpy(random(3), "gpu", 0, 0x10DE)
stream = [x for x in ort.get_ep_devices() if x.ep_name == cuda.EP_NAME][0].create_sync_stream()
"""
    result = python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[-1.]\n", "")
