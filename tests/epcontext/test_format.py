"""The stored format: what it promises to later releases, and how it meets damage."""

import copy
import dataclasses
import io
import os
import random as randomness
import shutil

import numpy as np
import onnx
import pytest

import nxrt
from nxrt.compiler.weights import Holder
from nxrt.dtypes import DType
from nxrt.epcontext import archive, constants, graphs, objects
from nxrt.epcontext.reader import StoredModel
from nxrt.errors import NxrtError
from nxrt.graph import Graph, Initializer, Node, ValueType
from tests import support
from tests.epcontext import format_1, models
from tests.epcontext.models import DENSE, assert_computes, load
from tests.platforms.files import symlink


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return models.embedded(DENSE, tmp_path_factory.mktemp("compiled"))


def as_array(content):
    return np.frombuffer(bytes(content), np.uint8)


def test_a_format_1_file_opens_for_ever():
    assert nxrt.compatibility(format_1.PATH).verdict == "prefer_recompilation"
    session = load(format_1.PATH)
    for feeds in format_1.FEEDS:
        support.assert_close(session.run(None, feeds), support.on_ort(format_1.SOURCE, feeds))


def test_every_field_of_a_graph_is_stored_or_known_to_be_needless():
    """A new field must get a place in the format, and a default for files that lack it."""
    names = {kind: {f.name for f in dataclasses.fields(kind)} for kind in (Graph, Node, ValueType)}
    assert names == {
        Graph: {
            "nodes", "inputs", "outputs", "types", "constants", "name", "is_subgraph",
            "final_outputs", "find_override", "parent_op",
        },
        Node: {
            "name", "op_type", "domain", "version", "inputs", "outputs", "attributes",
            "implicit_inputs", "assigned_to", "obstacle", "user_lowering",
        },
        ValueType: {"dtype", "shape", "description", "sub_byte"},
    }  # fmt: skip


def test_attributes_of_every_kind_come_back():
    table = Initializer(DType.int8, (1,), lambda: np.zeros(1, np.int8))
    plain = {
        "floats": (float("-inf"), -0.0, 0.1), "nan": float("nan"), "int": -(2**63),
        "texts": ("\udcff", "é\0"), "empty": (), "other": None,
    }  # fmt: skip
    node = Node("n", "Op", "d", 3, (None, "x"), ("y", None), plain | {"table": table})
    types = {"x": ValueType(DType.bfloat16, (1, "N", None)), "y": ValueType(None, None, "a map")}
    text = archive.to_json(
        graphs.write_graph(Graph([node], ("x",), ("y",), types, {}), lambda _: 0)
    )
    found = graphs.read_graph(archive.json.loads(text), [table])
    assert found.nodes[0].attributes.pop("table") is table
    assert repr(found.nodes[0]) == repr(dataclasses.replace(node, attributes=plain))
    assert found.types == types


@pytest.mark.parametrize(
    ("pack", "unpack", "is_described"),
    [
        (lambda x: np.pad(x.T[::-1], 3), lambda x: x[3:-3, 3:-3][::-1].T, True),
        (lambda x: x ^ 1, lambda x: x ^ 1, False),
        (lambda x: np.roll(x, 1), lambda x: np.roll(x, -1), False),
        (lambda x: x.view(np.int8), lambda x: x.view(np.int32), False),
    ],
)
def test_a_layout_is_stored_only_if_offsets_can_undo_it(pack, unpack, is_described):
    values = np.arange(35, dtype=np.int32).reshape(5, 7) * 3
    writer = archive.Writer(file := io.BytesIO())
    stored = constants.ConstantWriter(writer)
    stored.add(Initializer(DType.int32, (5, 7), lambda: values), Holder(pack(values), unpack))
    writer.finish({})
    assert ("offsets" in stored.entries[0]) == is_described
    found = constants.read_constant(archive.Archive(as_array(file.getvalue())), stored.entries[0])
    np.testing.assert_array_equal(found.read(), values)


@pytest.mark.parametrize(
    "name", ["os:system", "nxrt.system.files:Path", "nxrt.system.files:cache_folder"]
)
def test_only_nxrts_data_types_are_ever_constructed(name):
    with pytest.raises((ValueError, TypeError)):
        objects.decode({"object": [name, {}]}, {})


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 0x10]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: b"", "truncated to 0 bytes"),
        (lambda x: x[:40], "truncated to 40 bytes"),
        (lambda x: x[:-1], "is truncated to"),
        (lambda x: x + b"\0", "has grown to"),
        (lambda x: b"version https://git-lfs" + x, "does not begin as nxrt's does"),
        (lambda x: flipped(x, 1000), "weights or code fail their checksum"),
        (lambda x: flipped(x, len(x) - 9), "index fails its checksum"),
        (lambda x: x[:8] + b"\2" + x[9:], "unsupported: it has format 2.*Upgrade nxrt"),
    ],
)
def test_damage_gets_a_clear_error(compiled, tmp_path, damage, message):
    path, side_file = nxrt.compile(DENSE, tmp_path / "out.onnx")
    side_file.write_bytes(damage(side_file.read_bytes()))
    for model in (path, models.with_payload(compiled, damage(models.payload(compiled)))):
        with pytest.raises(Exception, match=message):
            load(model)


def test_a_side_file_must_be_there_and_be_the_right_one(tmp_path):
    path, side_file = nxrt.compile(DENSE, tmp_path / "out.onnx")
    nxrt.compile(models.MIXED, tmp_path / "other.onnx", claim="all")[1].replace(side_file)
    with pytest.raises(Exception, match="different compiles"):
        load(path)
    side_file.unlink()
    with pytest.raises(Exception, match=r"out_nxrt\.bin \(.*(?i:file).*Copy it"):
        load(path)
    getattr(os, "mkfifo", os.mkdir)(side_file)
    with pytest.raises(Exception, match="not a regular file"):
        load(path)


def assert_is_outside(path, name, folder):
    onnx.save(models.with_payload(onnx.load(path), name.encode()), folder / "m.onnx")
    with pytest.raises(Exception, match="outside the model's folder"):
        load(folder / "m.onnx")


def test_a_side_file_may_not_leave_the_models_folder(tmp_path):
    path, side_file = nxrt.compile(DENSE, tmp_path / "out.onnx")
    (inner := tmp_path / "inner").mkdir()
    rooted = os.path.splitdrive(side_file)[1]
    for name in (os.path.join("..", side_file.name), str(side_file), rooted, "out\0"):
        assert_is_outside(path, name, inner)
    onnx.save(models.with_payload(onnx.load(path), b"not UTF-8 \xff"), path)
    with pytest.raises(Exception, match="cannot read the compiled model's side file"):
        load(path)


def test_a_link_may_not_lead_out_of_it_either(tmp_path):
    path, side_file = nxrt.compile(DENSE, tmp_path / "out.onnx")
    (inner := tmp_path / "inner").mkdir()
    symlink(inner / "link.bin", side_file)
    assert_is_outside(path, "link.bin", inner)


def test_a_download_cache_may_link_both_files_elsewhere(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for number, path in enumerate(nxrt.compile(DENSE, tmp_path / "out.onnx")):
        symlink(path, shutil.move(path, blobs / str(number)))
    assert_computes(load(tmp_path / "out.onnx"), DENSE)


def test_a_node_whose_types_were_changed_is_refused(compiled):
    model = copy.deepcopy(compiled)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    with pytest.raises(Exception, match="have been changed"):
        load(model)


def test_every_changed_byte_is_noticed(compiled):
    rng, content = randomness.Random(0), models.payload(compiled)
    for position in [*range(64), *rng.choices(range(len(content)), k=500)]:
        for damaged in (flipped(content, position), content[:position]):
            with pytest.raises(NxrtError):
                StoredModel(as_array(damaged))


def places_in(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def test_a_malformed_index_gets_a_clear_error_or_is_harmless():
    rng, model, refused = randomness.Random(0), onnx.load(format_1.PATH), 0
    junk = [None, -1, 0, 64, 2**62, 1.5, "", "x", [], [[]], {}, [0, 64], {"graph": 1}]

    def change(index, body):
        holder, key = rng.choice(list(places_in(index)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(junk)

    for _ in range(600):
        content = models.payload(models.resealed(model, change))
        try:
            stored = StoredModel(as_array(content))
            for name in ("nxrt_0", "nxrt_1"):
                for constant in stored.graph(name).all_constants():
                    assert constant.read().shape == constant.shape
        except NxrtError as error:
            refused += 1
            assert "damaged" in str(error)
    assert refused > 300
