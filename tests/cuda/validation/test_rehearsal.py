"""The real checks, on the mock."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from scripts.validate_cuda import ROOT
from tests.platforms.marks import only_on_linux

pytestmark = [pytest.mark.slow, only_on_linux("the CUDA provider is validated on Linux")]
SANITIZER = """#!/bin/sh
echo "sanitizing with $*"
while [ "${1#--}" != "$1" ]; do shift 2; done
"$@" && echo "========= ERROR SUMMARY: 0 errors"
"""
TWINS = """
import numpy as np, onnxruntime as ort, torch
from scripts.validate_cuda.models import MODELS
from scripts.validate_cuda.modules import MODULES
for name, build in MODELS.items():
    model = build(is_small=False)
    _, x = next(model.inputs())
    [expected] = ort.InferenceSession(model.onnx).run(None, {"x": x})
    actual = MODULES[name](model)(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max(), equal_nan=False)
"""


def validate(folder, *arguments, **variables):
    command = sys.executable, "-m", "scripts.validate_cuda", f"--output={folder}", *arguments
    environment = os.environ | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 2, result.stdout + result.stderr
    assert "unvalidated: " in result.stdout.splitlines()[-1]
    return result.stdout, json.loads(next(folder.glob("*.json")).read_text())["checks"]


def test_nothing_passes_without_a_gpu_even_on_the_simulator(tmp_path):
    variables = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": "1"}
    _, checks = validate(tmp_path, "values-chain", **variables)
    assert [check["status"] for check in checks.values()] == ["not run"] * 2


def test_a_rehearsal(tmp_path):
    (sanitizer := tmp_path / "compute-sanitizer").write_text(SANITIZER)
    sanitizer.chmod(0o755)
    names = "values-cnn", "speed-chain", "speed-transformer", "threads-1", "sanitizer-racecheck"
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    printed, checks = validate(tmp_path, "--mock", "-k", "sum_of_nothing", *names, PATH=path)
    assert all(line.startswith("[mock] ") for line in printed.splitlines())
    for name, check in checks.items():
        lacks_torch = name.startswith("speed") and not find_spec("torch")
        assert check["status"] == ("not run" if lacks_torch else "rehearsed"), printed
        assert any(part["status"] == "rehearsed" for part in check["parts"])
        if name.startswith("speed"):
            [steps] = (x["profile"]["steps"] for x in check["parts"] if "profile" in x)
            assert (len(steps) == 1) == (name == "speed-chain")
    assert "ERROR SUMMARY: 0 errors" in checks["sanitizer-racecheck"]["parts"][0]["text"]
    assert "sanitizing with --tool racecheck" in next(tmp_path.glob("*.log")).read_text()


def test_each_pytorch_module_agrees_with_its_onnx_model():
    python = os.environ.get("NXRT_EXPORT_PYTHON")
    if not python:
        pytest.skip("NXRT_EXPORT_PYTHON names no environment with PyTorch")
    subprocess.run([python, "-c", TWINS], cwd=ROOT, check=True)
