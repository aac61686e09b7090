import json
import re
from pathlib import Path

import numpy as np
import pytest

import nxrt
from nxrt.abi import api
from nxrt.ep import profiling
from tests.support import assert_close, parse, random, session_options
from tests.tools import models


def test_counts_the_work_of_each_step(tmp_path):
    found = nxrt.profile(models.layer(), dims={"N": 24}, threads=1, runs=4)
    [step] = found.steps
    assert (step.name, step.provider, found.runs) == ("matmul 24×8×16", "nxrt", 4)
    assert step.op_types[-1] == "Relu"
    assert step.flops == 2 * 24 * 8 * 16 + 2 * 24 * 16
    assert step.gflops == step.flops / step.seconds / 1e9
    assert found.peak_gflops > 0 and found.peak_gbps > 0
    assert "matmul 24×8×16" in str(found) and "<svg" in found._repr_html_()

    found.save_trace(tmp_path / "trace.json")
    [event] = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (event["name"], event["ph"], event["dur"]) == (step.name, "X", step.seconds * 1e6)


def test_a_gather_moves_only_the_rows_that_it_picks():
    model = parse("g (int64[N] i) => (float[N, 32] y) { y = Gather(t, i) }", t=random(1000, 32))
    [step] = nxrt.profile(model, {"i": np.arange(10)}, threads=1, runs=1).steps
    assert step.bytes == 10 * 8 + 2 * 10 * 32 * 4


def test_a_reduction_counts_once_however_threads_share_it():
    model = parse("g (float[N] x) => (float[1] y) { y = ReduceSum(x) }")
    steps = nxrt.profile(model, dims={"N": 1_000_000}, threads=1, runs=1).steps
    assert sum(step.flops for step in steps) == pytest.approx(1e6, rel=0.01)


def test_a_convolution_counts_as_direct_whatever_the_method():
    text = "g (float[1, 64, 30, 30] x) => (float[1, 64, 28, 28] y) { y = Conv(x, w) }"
    steps = nxrt.profile(parse(text, w=random(64, 64, 3, 3)), threads=1, runs=1).steps
    assert sum(step.flops for step in steps) == 2 * 28 * 28 * 64 * 64 * 9


@pytest.mark.parametrize("queries", [1, 40])
def test_attention_counts_only_the_kernel_that_ran(queries):
    text = """g (float[2, Q, 16] q, float[2, 16, 24] k, float[2, 24, 16] v) => (float[2, Q, 16] y) {
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)
    }"""
    [step] = nxrt.profile(parse(text), dims={"Q": queries}, threads=1, runs=1).steps
    assert step.flops == 2 * 2 * queries * 24 * (16 + 16)


def test_sizes_follow_a_control_input():
    text = "g (float[1] x, int64[1] s) => (float[M] y) { e = Expand(x, s) y = Neg(e) }"
    [step] = nxrt.profile(parse(text), {"s": np.array([77])}, threads=1, runs=1).steps
    assert step.name == "loop 77"


def test_orts_nodes_take_their_place_among_ours():
    model = models.with_hostile_names(models.mixed())
    found = nxrt.profile(model, dims={models.HOSTILE: 3}, threads=1, runs=2, claim="all")
    assert [step.name for step in found.steps] == ["loop 12", "ORT Cast", "ORT Cast", "loop 12"]


@pytest.mark.parametrize(("exclude", "ops"), [("", {"Loop"}), ("Loop", {"Neg", "Abs"})])
@models.needs_bodies
def test_loops_are_timed(exclude, ops):
    found = nxrt.profile(models.loop(), threads=1, runs=2, claim="all", exclude_ops=exclude)
    assert ops <= {op for step in found.steps if step.provider == "nxrt" for op in step.op_types}


def profiled(tmp_path, model):
    options = session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    return nxrt.session(model, options, strict=True)


def test_steps_appear_in_orts_trace(tmp_path):
    session, x = profiled(tmp_path, models.with_hostile_names(models.layer())), random(3, 8)
    for _ in range(2):
        assert_close(session.run(None, {models.HOSTILE + "x": x}), [models.layer_output(x)])
    events = json.loads(Path(session.end_profiling()).read_text())
    ours = [event["name"] for event in events if event["cat"] == "Kernel"]
    assert ours == ["nxrt: MatMul + Add + Relu"] * 2 * api.is_available("CreateProfilingEvent")


def test_a_traced_run_still_reports_its_error(tmp_path):
    model = parse("g (int64[N] i) => (float[N, 32] y) { y = Gather(t, i) }", t=random(1000, 32))
    with pytest.raises(Exception, match="Gather node 'gather0'"):
        profiled(tmp_path, model).run(None, {"i": np.array([1000])})


def test_nothing_is_traced_unless_asked(monkeypatch):
    monkeypatch.setattr(profiling, "TracingProvider", None)
    x = random(3, 8)
    session = nxrt.session(models.layer(), session_options(), strict=True)
    assert_close(session.run(None, {"x": x}), [models.layer_output(x)])


def test_each_row_links_to_its_step():
    found = nxrt.profile(models.mixed(), threads=1, runs=1, claim="all")
    assert [x.step is None for x in found.steps] == [x.provider == "ort" for x in found.steps]
    assert "fabs" in found.steps[-1].step.llvm_ir
    page = found._repr_html_()
    links = set(re.findall(r'<a href="#([^"]*)" class="link">loop', page))
    targets = [page.partition(f'id="{x}"')[2].partition("</details>")[0] for x in links]
    assert sorted("absolute(" in x for x in targets) == [False, True]
