"""A compiled model's files belong together, and compiling replaces none of its source's."""

import os
import shutil
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import nxrt
from nxrt.epcontext.files import OutputError, files_of
from tests.epcontext import models
from tests.epcontext.models import DENSE, assert_computes, load
from tests.platforms.files import symlink
from tests.platforms.marks import not_on_windows
from tests.support import parse, random


def two_layers(seed=0, columns=4000):
    text = "g (float[N, 96] x) => (float[N, K] y) { h = MatMul(x, weights) y = Gemm(h, large) }"
    return parse(text, weights=models.WEIGHTS, large=random(70, columns, seed=seed))


def compile_into(folder, model):
    folder.mkdir(exist_ok=True)
    written = nxrt.compile(model, folder / "m.onnx", exclude_ops="Gemm")
    assert [path.name for path in written] == ["m.onnx", "m_nxrt.bin", "m_ort.bin"]
    return written


def from_bytes(path):
    folder = {"session.model_external_initializers_file_folder_path": str(path.parent)}
    return load(path.read_bytes(), {"ep.context_file_path": str(path), **folder})


def from_memory(path):
    return load(onnx.load(path), {"ep.context_file_path": str(path)})


def through_ort(path):
    return ort.InferenceSession(path, models.options_for_nxrt(), enable_fallback=0)


LOADERS = [load, from_bytes, from_memory, through_ort, lambda x: load(x, stored_code="use")]


@pytest.mark.parametrize("loader", LOADERS)
def test_orts_side_file_must_be_the_models_own(tmp_path, loader):
    path, _, weights = compile_into(tmp_path, two_layers())
    assert_computes(loader(path), two_layers())
    own = weights.read_bytes()
    for stale in two_layers(seed=1), two_layers(columns=5000):
        compile_into(tmp_path / "older", stale)[2].replace(weights)
        with pytest.raises(Exception, match=r"m_ort\.bin has changed, or comes from another"):
            loader(path)
    weights.write_bytes(own[:9999] + bytes([own[9999] ^ 1]) + own[10000:])
    with pytest.raises(Exception, match=r"m_ort\.bin has changed"):
        loader(path)
    for spoil in (lambda: weights.write_bytes(own[:-4]), weights.unlink):
        spoil()
        with pytest.raises(Exception, match=r"m_ort\.bin|(?i:external data)"):
            loader(path)


def test_a_sealed_model_serves_the_tools_and_compiles_again(tmp_path):
    path, _, weights = compile_into(tmp_path / "first", two_layers())
    assert [x.name for x in load(path).get_inputs()] == ["x"]
    assert not load(path).get_overridable_initializers()
    assert nxrt.explain(path).partitions[0].steps
    assert nxrt.profile(path, threads=1, runs=1).steps[0].flops
    again, _, copied = compile_into(tmp_path / "second", path)
    assert copied.stat().st_size == weights.stat().st_size
    shutil.rmtree(path.parent)
    assert_computes(load(again), two_layers())
    assert_computes(load(again, claim="all"), two_layers())


def test_with_no_partition_to_check_a_side_file_none_is_written(tmp_path):
    with pytest.raises(Exception, match="Unable to compile any nodes"):
        nxrt.compile(two_layers(), tmp_path / "m.onnx", exclude_ops="Gemm,MatMul")
    assert not os.listdir(tmp_path)


def test_an_embedded_model_needs_no_file_of_its_source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    onnx.save(two_layers(), folder / "m.onnx", save_as_external_data=True, location="m.data")
    [path] = nxrt.compile(folder / "m.onnx", tmp_path / "m.onnx", embed=True, exclude_ops="Gemm")
    shutil.rmtree(folder)
    assert_computes(load(path), two_layers())


def test_every_file_that_a_model_names_is_found(tmp_path):
    def external(name):
        tensor = onnx.TensorProto(name=name, data_location=onnx.TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=name)
        return tensor

    def constant(name):
        return helper.make_node("Constant", [], [name], value=external(name))

    body = helper.make_graph([constant("attribute")], "body", [], [], [external("in/body")])
    context = {"domain": "com.microsoft", "embed_mode": 0, "ep_cache_context": "side"}
    nodes = [
        helper.make_node("If", [], [], then_branch=body),
        helper.make_node("EPContext", [], [], **context),
    ]
    sparse = onnx.SparseTensorProto(values=external("sparse"))
    model = helper.make_model(
        helper.make_graph(nodes, "g", [], [], [external("weights")], sparse_initializer=[sparse]),
        functions=[helper.make_function("d", "F", [], [], [constant("function")], [])],
    )
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    names = "m.onnx", "attribute", "function", "in/body", "side", "sparse", "weights"
    assert files_of(str(path)) == [os.path.join(tmp_path, name) for name in names]


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("location", "output"),
    [
        *(("m.data", x) for x in ("m.data", "./sub/../m.data", "soft", "hard", "alias/m.onnx")),
        ("out_nxrt.bin", "out.onnx"),
        ("out_ort.bin", "out.onnx"),
    ],
)
def test_compiling_spares_the_sources_files(tmp_path, monkeypatch, location, output):
    monkeypatch.chdir(tmp_path)
    onnx.save(two_layers(), "m.onnx", save_as_external_data=True, location=location)
    os.mkdir("sub")
    if output == "hard":
        os.link(location, "hard")
    elif output in ("soft", "alias/m.onnx"):
        symlink("alias", ".")
        symlink("soft", location)
    before = contents()
    with pytest.raises(OutputError, match="choose another name"):
        nxrt.compile(tmp_path / "m.onnx", output, exclude_ops="Gemm")
    assert contents() == before


@pytest.mark.parametrize(("output", "weights"), [("m.data", "out.data"), ("out.onnx", "m.data")])
def test_saving_an_optimised_model_spares_them_too(tmp_path, monkeypatch, output, weights):
    monkeypatch.chdir(tmp_path)
    onnx.save(two_layers(), "m.onnx", save_as_external_data=True, location="m.data")
    before, options = contents(), ort.SessionOptions()
    options.optimized_model_filepath = output
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, weights)
    with pytest.raises(OutputError, match="would destroy the input"):
        nxrt.session("m.onnx", options)
    assert contents() == before


def test_a_renamed_model_keeps_its_side_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nxrt.compile(DENSE, "out.onnx")[0].rename("old.onnx")
    before = contents()
    compiler = ort.ModelCompiler(models.options_for_nxrt(), "old.onnx")
    for attempt in (
        lambda: nxrt.compile("old.onnx", "out.onnx", cores=3),
        lambda: compiler.compile_to_file("out.onnx"),
        lambda: compiler.compile_to_file("old.onnx"),
    ):
        with pytest.raises(Exception, match="would destroy the input"):
            attempt()
        assert contents() == before


@not_on_windows("its pipes are not among the files, and test_windows_files.py tries its devices")
def test_a_pipe_or_a_device_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OutputError, match="not a regular file"):
        nxrt.compile(DENSE, tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_compatibility_needs_no_side_file_but_judges_one(tmp_path):
    path, side_file = nxrt.compile(DENSE, tmp_path / "m.onnx")
    os.truncate(side_file, 1000)
    assert nxrt.compatibility(path).verdict == "unsupported"
    side_file.unlink()
    assert nxrt.compatibility(path).verdict == "optimal"


def test_partitions_that_share_an_embedded_archive_can_be_explained(tmp_path):
    found = nxrt.explain(models.embedded(models.MIXED, tmp_path, claim="all"))
    assert len(found.partitions) == 2 and not found.failure
