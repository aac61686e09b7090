"""The fields and config entries of `SessionOptions`, and what other sessions see of nxrt."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.bytecode import State
from nxrt.ep.sessions import intercepted
from nxrt.system import machine
from tests.abi.process import isolated
from tests.options.support import (
    by_devices,
    by_session,
    configured,
    every_route,
    names_plugins,
    plain,
)
from tests.platforms.marks import only_on_linux
from tests.support import (
    Fixed,
    assert_all_on_nxrt,
    assert_close,
    assignment,
    mixed_session,
    on_ort,
    one_node,
    parse,
    random,
)
from tests.versions import reads_outer_values, since_1_32

MODEL = parse("g (float[n, 8] x) => (y) { m = MatMul(x, w) y = Tanh(m) }", w=random(8, 200))
FEEDS = {"x": random(3, 8)}
LEVELS = ort.GraphOptimizationLevel


def assert_runs_on_nxrt(session):
    assert_all_on_nxrt(session)
    assert_close(session.run(None, FEEDS), on_ort(MODEL, FEEDS))


@every_route
@pytest.mark.parametrize(("threads", "variable", "cores"), [(3, "5", 3), (0, "5", 5), (0, "0", 7)])
def test_work_is_divided_for_orts_pool(route, threads, variable, cores, monkeypatch):
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", variable)
    monkeypatch.setattr("nxrt.target.physical_cores", lambda: 7)
    providers = []
    with intercepted(lambda provider: providers.append(provider) or provider):
        session = route(MODEL, configured(intra_op_num_threads=threads))
    assert_runs_on_nxrt(session)
    [partition] = providers[0].partitions
    assert partition.target.cores == partition._state[State.CORES] == cores


@only_on_linux("elsewhere, psutil counts the cores")
def test_threads_of_one_core_count_once(tmp_path, monkeypatch):
    for number, siblings in enumerate(["0,2", "1,3", "0,2", "1,3", "4"]):
        (folder := tmp_path / f"cpu{number}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    monkeypatch.setattr(machine, "_CPU_FOLDER", tmp_path)
    assert machine.physical_cores.__wrapped__() == 3


@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
def test_the_optimised_model_is_the_one_that_ort_saves(name, tmp_path):
    path = tmp_path / name
    options = configured(optimized_model_filepath=str(path))
    options.graph_optimization_level = LEVELS.ORT_ENABLE_EXTENDED
    plain(MODEL, options)
    wanted = path.stat().st_size  # ORT's own format is not written in a fixed order.
    path.unlink()
    assert_runs_on_nxrt(nxrt.session(MODEL, options, strict=True))
    assert path.stat().st_size == pytest.approx(wanted, abs=32)
    assert_close(on_ort(str(path), FEEDS), on_ort(MODEL, FEEDS))
    assert options.optimized_model_filepath == str(path)


@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
def test_through_orts_own_interface_saving_leaves_the_model_to_ort(name, tmp_path, caplog):
    session = by_devices(MODEL, configured(optimized_model_filepath=str(tmp_path / name)))
    assert "optimized_model_filepath" in caplog.text
    assert_close(session.run(None, FEEDS), on_ort(MODEL, FEEDS))
    assert_close(on_ort(str(tmp_path / name), FEEDS), on_ort(MODEL, FEEDS))


def test_the_optimised_model_never_replaces_its_source(tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="optimized_model_filepath is the model itself"):
        nxrt.session(path, configured(optimized_model_filepath=str(path)))
    assert path.read_bytes() == MODEL.SerializeToString()


@every_route
@pytest.mark.parametrize(
    ("in_memory", "keys"),
    [
        (False, []),
        (True, []),
        (False, ["use_memory_mapped_ort_model", "use_ort_model_bytes_for_initializers"]),
    ],
)
def test_a_model_in_orts_format(route, in_memory, keys, tmp_path):
    path = tmp_path / "model.ort"
    plain(MODEL, configured(optimized_model_filepath=str(path)))
    for entries in {}, {"session.load_model_format": "ORT"}:
        options = configured(entries | {f"session.{key}": "1" for key in keys})
        session = route(path.read_bytes() if in_memory else str(path), options)
        assert session.get_providers()[0] == nxrt.get_ep_name()
        assert_close(session.run(None, FEEDS), on_ort(MODEL, FEEDS))
    strict = nxrt.session(path, configured(), strict=True)
    assert_close(strict.run(None, FEEDS), on_ort(MODEL, FEEDS))


@reads_outer_values
@pytest.mark.parametrize("excluded", ["", "Loop"])
def test_a_body_with_an_outer_weight_in_orts_format(excluded, tmp_path):
    model = parse(
        """g (int64 n, float[4] x) => (float[4] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[4] v) => (still, next) {
            still = Identity(on) scaled = Mul(v, w) next = Tanh(scaled) }> }""",
        w=random(4),
    )
    path, feeds = tmp_path / "model.ort", {"n": np.array(3), "x": random(4)}
    plain(model, configured(optimized_model_filepath=str(path)))
    session, provider = mixed_session(path.read_bytes(), claim="all", exclude_ops=excluded)
    assert provider.partitions
    assert_close(session.run(None, feeds), on_ort(model, feeds))


@since_1_32("session.max_shape_override")
def test_a_hint_of_the_largest_shapes_fails_no_session(caplog):
    entries = {"session.max_shape_override": "x:[4,8]"}
    assert_runs_on_nxrt(by_session(MODEL, configured(entries)))
    assert_close(by_devices(MODEL, configured(entries)).run(None, FEEDS), on_ort(MODEL, FEEDS))
    assert "session.max_shape_override" in caplog.text


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_block_quantized_products_can_be_forced_to_float32(is_compiled, tmp_path):
    def product(level):
        inputs = random(4, 64), Fixed(random(8, 2, 16, dtype=np.uint8)), Fixed(random(16))
        sizes = {"K": 64, "N": 8, "bits": 4, "block_size": 32}
        return one_node(
            "MatMulNBits", *inputs, domain="com.microsoft", accuracy_level=level, **sizes
        )

    model, feeds = product(4)
    if is_compiled:
        [model] = nxrt.compile(model, tmp_path / "compiled.onnx", embed=True)
    session = by_session(model, configured({"mlas.qnbit.force_fp32": "1"}))
    assert_all_on_nxrt(session)
    assert_close(session.run(None, feeds), on_ort(*product(1)))


def test_a_compiled_model_without_weights_is_refused(tmp_path):
    entries = {"ep.context_enable": "1", "ep.context_file_path": str(tmp_path / "compiled.onnx")}
    with pytest.raises(Fail, match="holds its own weights"):
        by_session(MODEL, configured(entries | {"ep.enable_weightless_ep_context_nodes": "1"}))
    assert not list(tmp_path.iterdir())


def test_a_cancelled_load_stops():
    options = configured()

    def cancel(provider):
        options.set_load_cancellation_flag(True)
        return provider

    with intercepted(cancel), pytest.raises(Exception, match=r"(?i)cancel"):
        by_session(MODEL, options)


def test_a_selection_policy_in_the_options_gives_way():
    options = configured()
    options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_CPU)
    assert_runs_on_nxrt(by_session(MODEL, options))


@isolated
def test_other_sessions_do_not_see_nxrt():
    def seen():
        options = ort.SessionOptions()
        options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_CPU)
        chosen = ort.InferenceSession(MODEL.SerializeToString(), options).get_providers()
        return chosen, ort.get_available_providers(), [x.ep_name for x in ort.get_ep_devices()]

    before, meanwhile = seen(), []
    with intercepted(lambda provider: meanwhile.append(seen()) or provider):
        session = by_session(MODEL, configured())
    assert_runs_on_nxrt(session)
    assert [*meanwhile, seen()] == [before, before]


@names_plugins
def test_coming_after_orts_cpu_provider_is_a_warning(caplog):
    nxrt.register()
    names = [nxrt.get_ep_name(), "CPUExecutionProvider"]
    assert_runs_on_nxrt(ort.InferenceSession(MODEL.SerializeToString(), configured(), names))
    assert not caplog.text
    session = ort.InferenceSession(MODEL.SerializeToString(), configured(), names[::-1])
    assert list(assignment(session)) == names[1:]
    assert "Put NxrtExecutionProvider before it" in caplog.text


def test_the_library_is_not_one_of_custom_ops():
    with pytest.raises(Exception, match="register_execution_provider_library"):
        ort.SessionOptions().register_custom_ops_library(nxrt.get_library_path())
