"""Random graphs, fused by nxrt and run node by node by ORT. NXRT_SEEDS=a:b picks the slow seeds."""

import os

import onnx.printer
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from nxrt.options import GUARD_PAGES
from tests.compiler.random_graphs import RandomGraph, assert_agrees_with_ort
from tests.support import nxrt_session

SLOW_SEEDS = range(*map(int, os.environ.get("NXRT_SEEDS", "10:50").split(":")))


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
)
def test_a_random_graph_agrees_with_ort(seed, monkeypatch):
    if side := ("", "after", "", "before")[seed % 4]:
        monkeypatch.setenv(GUARD_PAGES, side)
    graph = RandomGraph(seed)
    model, (*legal, with_a_zero) = graph.model(), graph.feeds
    print(onnx.printer.to_text(model.graph)[-4000:])
    session = nxrt_session(model)
    # Where a size of 0 is illegal, it must be refused cleanly.
    try:
        session.run(None, with_a_zero)
    except (Fail, InvalidArgument, RuntimeException) as error:
        assert "internal error" not in str(error)
    for feeds in legal:
        assert_agrees_with_ort(session, model, feeds)
