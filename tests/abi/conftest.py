import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_headers(tmp_path_factory):
    """ORT 1.26's headers, from the folder that NXRT_ORT_HEADERS names or from conda-forge."""
    if folder := os.environ.get("NXRT_ORT_HEADERS"):
        return Path(folder)
    prefix = tmp_path_factory.mktemp("headers") / "ort"
    create = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--prefix", prefix]
    environment = os.environ | {"CONDA_OVERRIDE_CUDA": "12.9"}  # any build has the same headers
    command = [*create, "-c", "conda-forge", "onnxruntime-cpp=1.26.0"]
    subprocess.run(command, check=True, env=environment)
    return prefix / "include/onnxruntime/core/session"
