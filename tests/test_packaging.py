"""The wheel, built from the checkout and run outside it."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest

import nxrt
from tests.abi import fake
from tests.abi.process import ROOT

PROGRAM = """
import numpy as np, nxrt
session = nxrt.session("model.onnx", strict=True)
print(nxrt.__file__)
print(session.run(None, {"x": np.float32([1, -2])})[0].tolist())
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT]
    subprocess.run(build, check=True)
    [path] = folder.iterdir()
    return path


def test_the_wheel_is_pure_python_and_typed(wheel):
    assert wheel.name == f"onnxruntime_ep_numba-{nxrt.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    packaged = [name for name in names if ".dist-info/" not in name]
    assert all(name.startswith("nxrt/") for name in packaged)
    assert {name for name in packaged if not name.endswith(".py")} == {
        "nxrt/py.typed",
        "nxrt/include/nxrt_plugin.h",
    }
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_the_wheel_runs_a_model_with_no_compiler(wheel, tmp_path):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index"]
    subprocess.run([*install, "--no-compile", "--target", site, wheel], check=True)
    onnx.save(fake.NEGATE, tmp_path / "model.onnx")
    environment = os.environ | {"PATH": "", "NXRT_CACHE_DIR": "cache", "PYTHONPATH": str(site)}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True
    )
    source, result = output.splitlines()
    assert Path(source).is_relative_to(site)
    assert result == "[-1.0, 2.0]"
