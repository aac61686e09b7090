"""Weights that a session's options put in place of the model's own."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.external_data_helper import set_external_data
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.abi import session_options
from nxrt.epcontext import fingerprints
from tests.options.support import by_session, configured, every_route, plain
from tests.support import (
    assert_all_on_nxrt,
    assert_close,
    assignment,
    on_ort,
    parse,
    random,
)
from tests.versions import reads_outer_values

FEEDS = {"x": random(3, 8)}
OLD = {"w": random(8, 8), "b": random(8), "shape": np.array([-1, 4])}
NEW = {"w": random(8, 8, seed=1), "b": random(8, seed=1), "shape": np.array([-1, 2])}
VALUES = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in NEW.items()}


def model(weights=OLD):
    text = "g (float[n, 8] x) => (y) { m = MatMul(x, w) a = Add(m, b) y = Reshape(a, shape) }"
    return parse(text, **weights)


def sharing(names=NEW, entries=()):
    options = configured(entries)
    for name in names:
        options.add_initializer(name, VALUES[name])
    return options


def assert_computes(session, reference, feeds=FEEDS):
    assert_all_on_nxrt(session)
    assert_close(session.run(None, feeds), on_ort(reference, feeds))


@every_route
@pytest.mark.parametrize("names", [["w"], ["b"], ["shape"], NEW])
def test_add_initializer_replaces_a_weight(route, names):
    replaced = model(OLD | {name: NEW[name] for name in names})
    assert_close(plain(model(), sharing(names)).run(None, FEEDS), on_ort(replaced, FEEDS))
    assert_computes(route(model(), sharing(names)), replaced)


def test_a_name_that_the_model_lacks_changes_nothing():
    options = configured()
    options.add_initializer("another", VALUES["w"])
    assert_computes(by_session(model(), options), model())


@reads_outer_values
@pytest.mark.parametrize("excluded", [[], ["If"]])
def test_weights_that_a_body_reads_or_owns(excluded):
    def branching(w, b):
        whole = parse(
            """g (float[n, 8] x, bool c) => (float[n, 8] y) { y = If(c) <
            then_branch = t () => (float[n, 8] p) { m = MatMul(x, w) p = Add(m, b) },
            else_branch = e () => (float[n, 8] q) { q = Neg(x) }> }""",
            w=w,
        )
        [body] = (x.g for x in whole.graph.node[0].attribute if x.name == "then_branch")
        body.initializer.append(onnx.numpy_helper.from_array(b, "b"))
        return whole

    feeds = FEEDS | {"c": np.array(True)}
    session = nxrt.session(branching(OLD["w"], OLD["b"]), sharing(["w", "b"]), exclude_ops=excluded)
    assert nxrt.get_ep_name() in assignment(session)
    assert_close(session.run(None, feeds), on_ort(branching(NEW["w"], NEW["b"]), feeds))


def test_a_cached_plan_is_not_taken_for_other_weights(monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 1)
    for names in [], NEW, []:
        assert_computes(by_session(model(), sharing(names)), model(NEW if names else OLD))


@every_route
def test_the_weights_of_a_compiled_model_are_replaced(route, tmp_path):
    [path] = nxrt.compile(model(), tmp_path / "compiled.onnx", embed=True, strict=True)
    replaced = model(OLD | {"w": NEW["w"]})
    assert_computes(route(str(path), sharing(["w"])), replaced)
    assert_computes(route(str(path), configured()), model())


def test_a_model_is_compiled_with_the_weights_that_replace_its_own(tmp_path):
    path = str(tmp_path / "compiled.onnx")
    by_session(model(), sharing(entries={"ep.context_enable": "1", "ep.context_file_path": path}))
    assert_computes(by_session(path, configured()), model(NEW))


def test_a_large_table_is_shared_and_not_copied():
    table = random(1024, 256)
    value, options = ort.OrtValue.ortvalue_from_numpy(table), configured()
    options.add_initializer("table", value)
    lookup = parse("g (int64[n] i) => (y) { y = Gather(table, i) }", table=np.zeros_like(table))
    session = by_session(lookup, options)
    assert_all_on_nxrt(session)
    table[5] = 7
    assert_close(session.run(None, {"i": np.array([5, 9])}), [table[[5, 9]]])


def test_without_prepacking_a_weight_stays_live_as_on_ort():
    w = OLD["w"].copy()
    value = ort.OrtValue.ortvalue_from_numpy(w)
    options = configured({"session.disable_prepacking": "1"})
    options.add_initializer("w", value)
    session = by_session(model(), options)
    assert assignment(session)["CPUExecutionProvider"] == [["MatMul"]]
    w[:] = NEW["w"]
    assert_close(session.run(None, FEEDS), on_ort(model(OLD | {"w": w}), FEEDS))


def test_a_weight_of_another_shape_is_left_to_ort():
    value = ort.OrtValue.ortvalue_from_numpy(bias := random(1))
    options = configured()
    options.add_initializer("b", value)
    with pytest.raises(Fail, match="'b' is replaced with add_initializer by another type, shape"):
        nxrt.session(model(), options, strict=True)
    results = by_session(model(), options).run(None, FEEDS)
    assert_close(results, on_ort(model(OLD | {"b": bias}), FEEDS))


def test_where_orts_table_cannot_be_read_the_node_is_left_to_it(monkeypatch):
    monkeypatch.setattr(session_options, "_table_offset", lambda: None)
    session = by_session(model(), sharing(["w"]))
    assert assignment(session)["CPUExecutionProvider"] == [["MatMul"]]
    assert_close(session.run(None, FEEDS), on_ort(model(OLD | {"w": NEW["w"]}), FEEDS))


def with_external_weights(folder):
    """Its file holds the old weights."""
    whole = model()
    for tensor in whole.graph.initializer[:2]:
        (folder / tensor.name).write_bytes(tensor.raw_data)
        set_external_data(tensor, tensor.name, 0, len(tensor.raw_data))
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
    (folder / "model.onnx").write_bytes(whole.SerializeToString())
    return str(folder / "model.onnx")


@every_route
def test_add_external_initializers(route, tmp_path):
    options = configured()
    options.add_external_initializers(["w"], [VALUES["w"]])
    assert_computes(route(with_external_weights(tmp_path), options), model(OLD | {"w": NEW["w"]}))


@every_route
def test_external_files_in_memory(route, tmp_path):
    options, files = configured(), [NEW[name].tobytes() for name in ("w", "b")]
    options.add_external_initializers_from_files_in_memory(["w", "b"], files, list(map(len, files)))
    replaced = model(NEW | {"shape": OLD["shape"]})
    assert_computes(route(with_external_weights(tmp_path), options), replaced)


def test_a_lora_adapter_overrides_an_input_with_a_default(tmp_path):
    text = "g (float[n, 8] x, float[8, 8] w) => (y) { y = MatMul(x, w) }"
    written, adapter, run_options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    written.set_parameters({"w": VALUES["w"]})
    written.export_adapter(path := str(tmp_path / "a.onnx_adapter"))
    adapter.Load(path)
    run_options.add_active_adapter(adapter)
    session = by_session(parse(text, w=OLD["w"]), configured())
    assert_all_on_nxrt(session)
    assert_close(session.run(None, FEEDS), [FEEDS["x"] @ OLD["w"]])
    assert_close(session.run(None, FEEDS, run_options), [FEEDS["x"] @ NEW["w"]])
