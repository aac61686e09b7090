import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_headers(tmp_path_factory):
    """ORT 1.24's headers, from the folder that NXRT_ORT_HEADERS names or from conda-forge."""
    if folder := os.environ.get("NXRT_ORT_HEADERS"):
        return Path(folder)
    prefix = tmp_path_factory.mktemp("headers") / "ort"
    create = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--prefix", prefix]
    subprocess.run([*create, "-c", "conda-forge", "onnxruntime-cpp=1.24.2=*cpu"], check=True)
    return prefix / "include/onnxruntime/core/session"
