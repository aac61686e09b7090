"""What onnxruntime-genai's builder writes for a CPU runs whole, and gives ORT's logits."""

import json
import os
import sys

import numpy as np
import pytest

from benchmarks.sources import EXPORT_PYTHON
from tests.activation import tiny_decoders
from tests.activation.support import run


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny_decoders.DECODERS)
def test_windows_caps_norms_and_experts(tmp_path, name):
    python = os.environ.get(EXPORT_PYTHON, sys.executable)
    run([python, "-m", tiny_decoders.__name__, tmp_path, name])
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["claimed"] == report["nodes"] > 0
    logits = np.load(tmp_path / "logits.npz")
    errors = np.linalg.norm(logits["nxrt"] - logits["ort"], axis=1)
    # An int4 model rounds its activations to int8, where the least difference flips some.
    bound = 5e-2 if name.endswith("int4") else 1e-4
    assert (errors < bound * np.linalg.norm(logits["ort"], axis=1)).all()
