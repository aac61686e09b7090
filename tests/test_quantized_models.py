"""Whole models in fewer bits, against ORT running their nodes as they are written."""

import numpy as np
import onnxruntime as ort
import pytest

from benchmarks import workloads
from benchmarks.workloads.models import minilm
from nxrt.tools.bench.accuracy import relative_error
from tests.support import kernel_names, nxrt_session, on_ort, recorded_plans, session_options

pytestmark = pytest.mark.slow


def test_resnet_in_qdq_form():
    workload = workloads.get("resnet50-qdq")
    path, feeds = workload.model(), workload.feeds()
    results = nxrt_session(path, optimize=True).run(None, feeds)
    assert relative_error(results, on_ort(path, feeds)) < workload.tolerance


def test_minilm_in_int8_is_exact_until_a_value_rounds_the_other_way():
    """That is rare among a few tokens, so most short inputs agree to the last digits."""
    workload = workloads.get("minilm-int8")
    ours = nxrt_session(workload.model(), optimize=True)
    theirs = ort.InferenceSession(workload.model(), session_options())
    trials = ({name: x[:, :5] for name, x in feeds.items()} for feeds in workload.trials())
    errors = [relative_error(ours.run(None, x), theirs.run(None, x)) for x in trials]
    assert np.median(errors) < 1e-5
    assert max(errors) < 0.25


def test_minilm_in_float16():
    workload = workloads.get("minilm-float16")
    with recorded_plans() as plans:
        results = nxrt_session(workload.model(), optimize=True).run(None, workload.feeds())
    assert relative_error(results, on_ort(minilm(), workload.feeds())) < workload.tolerance
    assert "attention" in kernel_names(plans[0])
