"""Random graphs, fused for the GPU and run node by node by ORT. NXRT_SEEDS=a:b picks the seeds."""

import os

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import nxrt
from nxrt.runtime import cuda
from tests.compiler import random_graphs
from tests.cuda.on_device.support import IS_SIMULATED, thorough
from tests.support import assignment, session_options

_USUAL = {"simulator": "0:4", "mock": "0:1", "hardware": "0:40"}[os.environ["NXRT_TEST_GPU"]]


@thorough
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("NXRT_SEEDS", _USUAL).split(":"))))
def test_a_random_graph_agrees_with_ort(seed, monkeypatch):
    if IS_SIMULATED:
        monkeypatch.setattr(random_graphs, "_MAX_ELEMENTS", 160)
        monkeypatch.setattr(random_graphs, "_SIZES", (1, 2, 2, 3, 3, 4, 5, 7, 9))
    graph = random_graphs.RandomGraph(seed)
    model, (*legal, with_a_zero) = graph.model(), graph.feeds
    session = nxrt.session(model, session_options(1), device="cuda")
    assert cuda.EP_NAME in assignment(session)
    try:
        if len(assignment(session)) == 1:  # Some of ORT's own kernels crash on a size of 0.
            session.run(None, with_a_zero)
    except (Fail, InvalidArgument, RuntimeException) as error:
        assert "internal error" not in str(error) and "CUDA_ERROR" not in str(error)
    for feeds in legal:
        random_graphs.assert_agrees_with_ort(session, model, feeds)
