"""Compiled models and the plan cache on the mock, whose GPUs are an sm_90 and an sm_80."""

import contextlib
import json
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.compiler import pipeline
from nxrt.epcontext import fingerprints
from nxrt.epcontext.reader import StoredModel
from nxrt.jit import loader
from nxrt.jit.cuda import cache
from nxrt.runtime import cuda
from nxrt.tools.cli import main
from tests.cuda.on_device.support import cuda_session
from tests.cuda.on_device.test_runtime import BROADCAST, BUSY, busy_feeds
from tests.cuda.on_device.test_surfaces import MIXED, SUM, ep_devices
from tests.cuda.test_processes import python
from tests.support import assert_close, assignment, on_ort, one_node, parse, random, session_options

pytestmark = pytest.mark.slow
STRICT = "session.fail_on_suboptimal_compiled_model"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "compiled.onnx"


@contextlib.contextmanager
def counting_plans():
    with mock.patch.object(pipeline, "compile_for_cuda", wraps=pipeline.compile_for_cuda) as plans:
        yield plans


def plans_in(path, model, *feed_sets, **options):
    """How many variants it takes to load a model on a GPU, and to get these runs right."""
    with counting_plans() as plans:
        session = cuda_session(path, **options)
        for feeds in feed_sets:
            assert_close(session.run(None, feeds), on_ort(model, feeds))
    return plans.call_count


@pytest.mark.parametrize("embed", [False, True])
def test_a_compiled_model_runs_its_own_code_at_any_size(out, embed, monkeypatch):
    assert len(nxrt.compile(BUSY, out, device="cuda", embed=embed, strict=True)) == 2 - embed
    found = nxrt.compatibility(out)
    assert found.verdict == "optimal" and "code for sm_90" in found.reason
    # As in a new process, with an empty cache.
    monkeypatch.setattr(cache, "images", {})
    monkeypatch.setattr(cache, "obtain", None)
    monkeypatch.setattr(cuda.devices()[0], "_functions", {})
    assert plans_in(out, BUSY, busy_feeds(2), busy_feeds(40)) == 0
    assert cache.images and not any(map(loader.is_loaded, cache.images))
    with pytest.raises(Exception, match=r"Gather node.*an index is out of range"):
        cuda_session(out).run(None, busy_feeds(2) | {"i": np.array([0, 2])})


def test_a_new_process_with_an_empty_cache_plans_and_compiles_nothing(out, tmp_path):
    nxrt.compile(SUM, out, device="cuda")
    script = """
import sys, numpy as np, nxrt
from tests.cuda.mock.driver import Gpu, MockDriver
MockDriver([Gpu()]).install()
session = nxrt.session(sys.argv[1], device="cuda", strict=True)
print(session.run(None, {"x": np.zeros(1, np.float32)})[0].tolist())
print(sorted({"nxrt.compiler.pipeline", "nxrt.runtime.executor"} & set(sys.modules)))
"""
    result = python("-c", script, out, NXRT_CACHE_DIR=str(tmp_path / "cache"))
    [expected] = on_ort(SUM, {"x": np.zeros(1, np.float32)})
    assert result.stdout == f"{expected.tolist()}\n[]\n", result.stderr
    assert not list(tmp_path.glob("cache/**/nxrt_*"))


def test_samples_store_their_variants_and_others_are_planned(out):
    whole, row, column = ({"x": random(*shape)} for shape in ((7, 5), (1, 5), (7, 1)))
    nxrt.compile(BROADCAST, out, device="cuda", samples=[row])
    assert plans_in(out, BROADCAST, whole, row) == 0
    assert plans_in(out, BROADCAST, column) == 1


def test_another_compute_capability_compiles_the_source_graph(out, driver):
    nxrt.compile(SUM, out, device="cuda", device_id=1)
    assert plans_in(out, SUM, {"x": random(5)}, device_id=1) == 0
    with mock.patch.object(StoredModel, "restore", None):
        assert plans_in(out, SUM, {"x": random(5)}) == 1
    options = session_options(1)
    options.add_session_config_entry(STRICT, "1")
    with pytest.raises(Fail, match="holds code for sm_80, which is not used on sm_90"):
        nxrt.session(out, options, device="cuda")


def test_the_cpu_compiles_the_source_graph_of_a_gpus_model(out):
    nxrt.compile(SUM, out, device="cuda")
    with mock.patch.object(StoredModel, "executor", None):
        session = nxrt.session(out, session_options(1), strict=True)
    assert list(assignment(session)) == [nxrt.get_ep_name()]
    assert_close(session.run(None, feeds := {"x": random(5)}), on_ort(SUM, feeds))
    with mock.patch.object(cuda, "devices", tuple):
        found = nxrt.compatibility(out)
    assert found.verdict == "prefer_recompilation" and "not used on the CPU" in found.reason


@pytest.mark.parametrize("strict", [False, True])
def test_a_gpu_refuses_the_cpus_model(out, strict):
    nxrt.compile(SUM, out, strict=True)
    with pytest.raises(Exception, match=r'compiled for the CPU: .* with device="cuda"'):
        nxrt.session(out, device="cuda", strict=strict)


def relabelled(model, out):
    """A model with the CPU's code, whose node claims to be the GPU's."""
    nxrt.compile(model, out, embed=True, strict=True)
    forged = onnx.load(out)
    [source] = (x for x in forged.graph.node[0].attribute if x.name == "source")
    source.s = cuda.EP_NAME.encode()
    return forged


def test_the_cpus_code_is_not_loaded_on_a_gpu_whatever_its_node_says(out):
    with mock.patch.object(StoredModel, "executor", None):
        assert plans_in(relabelled(SUM, out), SUM, {"x": random(5)}) == 1
    scatter, _ = one_node("ScatterND", random(5), np.array([[2]]), random(1))
    with pytest.raises(Fail, match=r"ScatterND node.*holds it, but it has no CUDA form"):
        cuda_session(relabelled(scatter, out))


def test_code_that_is_not_trusted_does_not_run(out, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("NXRT_CONFIG_DIR", str(tmp_path / "another user"))
        nxrt.compile(SUM, out, device="cuda")
    assert "signed by the key" in nxrt.compatibility(out).reason
    assert plans_in(out, SUM, {"x": random(5)}) == 1
    assert plans_in(out, SUM, {"x": random(5)}, stored_code="use") == 0


def test_orts_own_interface_compiles_a_mixed_graph(out):
    options, feeds = session_options(1), {"x": random(3, 3)}
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(out))
    writing = nxrt.session(MIXED, options, device="cuda", exclude_ops="Det")
    model = onnx.load(out)
    assert [node.op_type for node in model.graph.node] == ["EPContext", "Det", "EPContext"]
    with counting_plans() as plans:
        loading = nxrt.session(out, device="cuda", exclude_ops="Det")
    assert not plans.called
    for session in writing, loading:
        assert_close(session.run(None, feeds), on_ort(MIXED, feeds))
    [info] = (x.value for x in model.metadata_props if x.key.endswith(cuda.EP_NAME))
    verdict = ort.capi._pybind_state.get_model_compatibility_for_ep_devices(ep_devices()[:1], info)
    assert verdict.name == "EP_SUPPORTED_OPTIMAL"


def test_a_background_start_loads_a_compiled_model_at_once(out):
    nxrt.compile(SUM, out, device="cuda")
    session = nxrt.session(out, session_options(1), device="cuda", start="background")
    assert list(assignment(session)) == [cuda.EP_NAME]


def test_the_command_line_compiles_for_a_gpu(out, tmp_path, capsys):
    onnx.save(SUM, source := tmp_path / "model.onnx")
    assert main(["compile", str(source), str(out), "-o", "device=cuda", "--json"]) == 0
    assert "code for sm_90" in json.loads(capsys.readouterr().out)["reason"]


def test_the_plan_cache_keeps_each_gpus_programs_apart(monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 1)
    # Large enough to be packed again at load, and new in each run of this test.
    weight = np.random.default_rng().standard_normal((70, 70)).astype(np.float32)
    model = parse("g (float[1] x) => (float[70, 70] y) { y = Add(x, w) }", w=weight)
    counts = [plans_in(model, model, {"x": random(1)}, device_id=gpu) for gpu in (0, 0, 1, 1)]
    assert counts == [1, 0, 1, 0]
