"""`nxrt.profile` and ORT's profiler on a GPU."""

import json
from pathlib import Path

import numpy as np
import pytest

import nxrt
from tests.cuda.on_device.support import IS_SIMULATED
from tests.cuda.on_device.test_surfaces import MIXED
from tests.ops.test_group_query import step
from tests.support import ORT_RELEASE, assert_close, on_ort, parse, random, session_options

pytestmark = pytest.mark.slow
MODEL = parse(
    """g (float[n] x, int64[2] shape) => (float[?, ?] y) {
    a = Reshape(x, shape)  b = Softmax<axis = 0>(a)  y = Softmax<axis = 1>(b) }"""
)
FEEDS = {"x": random(6), "shape": np.array([2, 3])}


def test_each_step_has_its_time_and_its_work(tmp_path):
    found = nxrt.profile(MODEL, FEEDS, runs=2, threads=1, device="cuda")
    assert len(found.steps) > 1
    assert {(x.provider, *set(x.op_types)) for x in found.steps} == {("nxrt", "Softmax")}
    # The sizes come from the control tensor, which is on the GPU.
    assert all(x.seconds > 0 and x.bytes for x in found.steps)
    assert found.steps[-1].flops and found.steps[-1].name.endswith(" 6")
    assert found.peak_gflops is found.peak_gbps is None
    assert (".entry nxrt_" in found.steps[0].step.assembly) != IS_SIMULATED
    assert "latency of a launch" in str(found).replace("\n", " ")
    found.save(tmp_path / "profile.html")


def test_a_step_is_awaited_before_its_clock_stops(driver, monkeypatch):
    if not driver:
        pytest.skip("only the mock shows what is in flight")
    launch, busy = driver.cuLaunchKernel, []

    def noting(*arguments):
        busy.append(not driver.gpus[0].streams.are_idle)
        launch(*arguments)

    monkeypatch.setattr(driver, "cuLaunchKernel", noting)
    nxrt.profile(MODEL, FEEDS, runs=1, threads=1, device="cuda")
    assert len(busy) > 1 and not any(busy)


def test_a_report_shows_the_kernels_that_update_a_cache(tmp_path):
    found = nxrt.profile(*step(1, [6], 8), runs=1, threads=1, device="cuda")
    assert {kind for x in found.steps for kind in x.op_types} == {"GroupQueryAttention"}
    found.save(path := tmp_path / "profile.html")
    assert "extend_cache" in path.read_text()
    assert all(x.step.source for x in found.steps)


def test_orts_nodes_are_among_the_steps():
    found = nxrt.profile(MIXED, runs=1, threads=1, device="cuda", exclude_ops="Det")
    steps = [(x.provider, *x.op_types) for x in found.steps]
    assert sorted(steps) == [("nxrt", "Add"), ("nxrt", "Neg"), ("ort", "Det")]


@pytest.mark.skipif(ORT_RELEASE < 25, reason="a plugin has a profiler from ORT 1.25")
def test_orts_trace_has_an_event_for_each_step(tmp_path):
    options = session_options(1)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "ort")
    session = nxrt.session(MODEL, options, device="cuda", strict=True)
    assert_close(session.run(None, FEEDS), on_ort(MODEL, FEEDS))
    events = json.loads(Path(session.end_profiling()).read_text())
    names = [x["name"] for x in events if x["cat"] == "Kernel"]
    assert len(names) > 1 and set(names) == {"nxrt: Softmax"}
