"""The workflow for GitHub Actions, as far as it can be checked without running it."""

import os
import re
import subprocess
import sys

import pytest

from tests.abi.process import ROOT

pytestmark = pytest.mark.slow

WORKFLOW = ROOT / ".github/workflows/tests.yml"
WHEELS = {
    "Linux x86-64": "x86_64-manylinux_2_28",
    "Linux aarch64": "aarch64-manylinux_2_28",
    "Windows x86-64": "x86_64-pc-windows-msvc",
    "macOS arm64": "aarch64-apple-darwin",
}


def test_actionlint_accepts_it_and_no_misspelt_copy(tmp_path):
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix := tmp_path / "lint"]
    subprocess.run([*create, "-c", "conda-forge", "actionlint"], check=True)
    subprocess.run([prefix / "bin/actionlint", WORKFLOW], check=True)
    (copy := tmp_path / "copy.yml").write_text(WORKFLOW.read_text().replace("macos-15", "macos15"))
    assert subprocess.run([prefix / "bin/actionlint", copy]).returncode == 1


@pytest.mark.parametrize("system", WHEELS)
def test_each_package_has_a_wheel(system):
    [extras] = re.findall(rf'system: {system}, .* extras: "?([\w,]+)', WORKFLOW.read_text())
    command = [sys.executable, "-m", "uv", "pip", "compile", "--only-binary", ":all:"]
    command += ["--python-platform", WHEELS[system], "--python-version", "3.11", "pyproject.toml"]
    command += [f"--extra={each}" for each in extras.split(",")]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    assert b"\nonnxruntime==" in subprocess.check_output(command, cwd=ROOT, env=environment)
