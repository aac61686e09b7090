"""Large external weights that need no packing are mapped."""

import os
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from nxrt.compiler import pipeline
from nxrt.epcontext import fingerprints
from nxrt.system import IS_WINDOWS
from nxrt.system.memory import peak_bytes, reset_peak
from tests.options.support import by_session, configured, resident_mib
from tests.support import assert_all_on_nxrt, assert_close, nxrt_session, parse, random
from tests.versions import reads_outer_values

ROWS, WIDTH = 1 << 16, 1024
LOOKUP = "g (int64[n] i) => (y) { y = Gather(table, i) }"
IN_BODY = """g (int64[n] i) => (y) { c = Constant<value = bool {1}>() y = If(c) <
    then_branch = t () => (p) { p = Gather(table, i) },
    else_branch = e () => (q) { q = Gather(table, i) }> }"""
INDICES = {"i": np.array([3, 5])}


def save(folder, text, table, rows=None, offset=0):
    """The file is sparse from the end of `table` to `rows`."""
    model, shape = parse(text), [rows or len(table), table.shape[1]]
    kind = onnx.helper.np_dtype_to_tensor_dtype(table.dtype)
    tensor = model.graph.initializer.add(name="table", dims=shape, data_type=kind)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", "table.data"), ("offset", str(offset)):
        tensor.external_data.add(key=key, value=value)
    with open(os.path.join(folder, "table.data"), "wb") as file:
        file.write(bytes(offset) + table.tobytes())
        file.truncate(offset + shape[0] * table[0].nbytes)
    onnx.save(model, path := os.path.join(folder, "model.onnx"))
    return path


def peak_growth(work):
    reset_peak()
    before = resident_mib()
    work()
    return peak_bytes(work) / 2**20 - before


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        (LOOKUP, np.float32),
        (LOOKUP, np.float16),
        pytest.param(IN_BODY, np.float32, marks=reads_outer_values),
    ],
)
def test_a_table_is_neither_copied_nor_read_whole(text, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 1)
    table = random(8, WIDTH, dtype=dtype)
    path = save(tmp_path, text, table, ROWS)

    def look_up():
        session = nxrt_session(path)
        assert_close(session.run(None, INDICES), [table[[3, 5]]])

    look_up()  # Compiles the kernels.
    assert peak_growth(look_up) < 32
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 1000)
    assert peak_growth(look_up) < 32


@pytest.mark.parametrize("offset", [0, 3, 4100])
def test_a_table_outlives_its_file_and_the_working_folder(offset, tmp_path, monkeypatch):
    table = random(256, WIDTH)
    monkeypatch.chdir(tmp_path)
    session = nxrt_session(save("", LOOKUP, table, offset=offset))
    monkeypatch.chdir("/")
    (tmp_path / "newer").write_bytes(bytes(table.nbytes + offset))
    if IS_WINDOWS:  # A mapped file can be moved there, but not replaced.
        (tmp_path / "table.data").rename(tmp_path / "older")
    (tmp_path / "newer").replace(tmp_path / "table.data")
    assert_close(session.run(None, {"i": np.array([0, 255])}), [table[[0, 255]]])


@reads_outer_values
def test_a_body_reads_a_small_external_weight_of_the_main_graph(tmp_path):
    table = random(8, WIDTH)
    session = nxrt_session(save(tmp_path, IN_BODY, table))
    assert_close(session.run(None, INDICES), [table[[3, 5]]])


def test_a_location_outside_the_models_folder_is_refused(tmp_path):
    model = onnx.load(save(tmp_path, LOOKUP, random(256, WIDTH)), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../table.data"
    (path := tmp_path / "inner" / "model.onnx").parent.mkdir()
    path.write_bytes(model.SerializeToString())
    with pytest.raises(Exception, match="escapes model directory"):
        nxrt_session(path)


def test_a_model_in_memory_finds_the_folder_that_its_options_name(tmp_path):
    table = random(256, WIDTH)
    model = onnx.load(save(tmp_path, LOOKUP, table), load_external_data=False)
    key = "session.model_external_initializers_file_folder_path"
    session = by_session(model, configured({key: str(tmp_path)}))
    assert_all_on_nxrt(session)
    assert_close(session.run(None, INDICES), [table[[3, 5]]])


def test_a_tensor_of_the_options_goes_before_the_file(tmp_path):
    path, table = save(tmp_path, LOOKUP, random(256, WIDTH)), random(256, WIDTH, seed=1)
    value, content = ort.OrtValue.ortvalue_from_numpy(table), table.tobytes()
    shared, external, in_memory = configured(), configured(), configured()
    shared.add_initializer("table", value)
    external.add_external_initializers(["table"], [value])
    in_memory.add_external_initializers_from_files_in_memory(
        ["table.data"], [content], [len(content)]
    )
    for options in shared, external, in_memory:
        session = by_session(path, options)
        assert_all_on_nxrt(session)
        assert_close(session.run(None, INDICES), [table[[3, 5]]])


def test_a_cached_plan_follows_the_file(tmp_path, monkeypatch):
    """The plan holds a row that is folded from the table, so it depends on the table's values."""
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 1)
    folded = """g (int64[n] i) => (y) { k = Constant<value_int = 7>()
        row = Gather(table, k) rows = Gather(table, i) y = Add(rows, row) }"""
    for seed in 0, 1, 1:
        table = random(256, WIDTH, seed=seed)
        session = nxrt_session(save(tmp_path, folded, table))
        assert_close(session.run(None, INDICES), [table[[3, 5]] + table[7]])
        del session
    nxrt_session(save(tmp_path, LOOKUP, random(256, WIDTH)))
    with mock.patch.object(pipeline, "plan_for_cpu", side_effect=AssertionError("planned again")):
        session = nxrt_session(save(tmp_path, LOOKUP, table))
    assert_close(session.run(None, INDICES), [table[[3, 5]]])


@pytest.mark.parametrize("rows", [8, 256])
@pytest.mark.parametrize("damage", [os.remove, lambda x: os.truncate(x, 5000), os.mkdir])
def test_damaged_external_data_gets_one_line(damage, rows, tmp_path):
    path = save(tmp_path, LOOKUP, random(rows, WIDTH))
    if damage is os.mkdir:
        os.remove(tmp_path / "table.data")
    damage(tmp_path / "table.data")
    with pytest.raises(Exception, match="table") as raised:
        nxrt_session(path)
    assert "internal error" not in str(raised.value)
    assert len(str(raised.value).strip().splitlines()) == 1


def test_a_cached_variant_follows_the_file(tmp_path, monkeypatch):
    """Only the variant reads the table, and it holds the folded result."""
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 1)
    folded = "g (int64[1] axes) => (y) { y = ReduceMax(table, axes) }"
    for seed in (0, 1, 1):
        table = random(256, WIDTH, seed=seed)
        session = nxrt_session(save(tmp_path, folded, table))
        assert_close(session.run(None, {"axes": np.array([0])}), [table.max(0, keepdims=True)])
        del session
