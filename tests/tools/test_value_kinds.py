"""The tools on models whose inputs and outputs are strings, sequences, maps and optionals."""

import json
import math
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import nxrt
from nxrt.tools.bench.accuracy import relative_error
from nxrt.tools.cli import main
from tests.support import parse, random

X = random(2, 3)
# Each has a Neg for nxrt to run.
OUTPUTS = parse(
    """g (float[N, 3] x) => (
        seq(map(int64, float)) by_number, seq(map(string, float)) by_name, seq(float[N, 3]) both,
        string[N, 3] texts, optional(float[N, 3]) some, optional(float[N, 3]) none
    ) {
        y = Neg(x)
        by_number = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1, 2]> (y)
        by_name = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b", "c"]> (y)
        both = SequenceConstruct(x, y)
        texts = Cast <to = 8> (y)
        some = Optional(y)
        none = Optional <type = float[N, 3]> ()
    }"""
)
INPUTS = parse(
    """g (
        string[N] texts, seq(float[2, 3]) rows, map(string, float) pairs, optional(float[2]) maybe
    ) => (float[N] y, float[M, 3] joined, float[1, 2] vector, bool given) {
        numbers = Cast <to = 1> (texts)
        y = Neg(numbers)
        joined = ConcatFromSequence <axis = 0> (rows)
        vector = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (pairs)
        given = OptionalHasElement(maybe)
    }"""
)
FEEDS = {"rows": [X, -X], "pairs": {"b": 2.5}}


@pytest.mark.parametrize(("model", "feeds"), [(OUTPUTS, None), (INPUTS, FEEDS)], ids=["out", "in"])
def test_every_tool_takes_them(model, feeds):
    reports = [
        nxrt.explain(model, claim="all"),
        checked := nxrt.check(model, feeds, claim="all"),
        nxrt.profile(model, feeds, threads=1, runs=1, claim="all"),
        timed := nxrt.bench(model, feeds, threads=1, seconds=0.01, claim="all"),
    ]
    assert checked.ok
    assert [(row["failure"], row["error"]) for row in timed.rows] == [(None, None), (None, 0)]
    assert all(str(x) and x._repr_html_() and json.dumps(x.to_dict()) for x in reports)


def test_run_shows_each_kind_of_output(tmp_path, capsys):
    onnx.save(OUTPUTS, path := tmp_path / "m.onnx")
    assert main(["run", str(path), "--json", "--save", str(tmp_path / "r.html")]) == 0
    assert [output["type"] for output in json.loads(capsys.readouterr().out)["outputs"]] == [
        *("a sequence of 1", "a sequence of 1", "a sequence of 2"),
        *("string[1, 3]", "float32[1, 3]", "an empty optional"),
    ]


def test_run_saves_each_kind_of_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(OUTPUTS, "m.onnx")
    np.save("x.npy", X)
    assert main(["run", "m.onnx", "-i", "x.npy", "--output", "out.npz"]) == 0
    saved = dict(np.load("out.npz"))
    np.testing.assert_allclose(saved.pop("texts").astype(np.float32), -X, rtol=1e-6)
    expected = {"by_number/keys": [0, 1, 2], "by_name/keys": ["a", "b", "c"], "both/0": X}
    negated = dict.fromkeys(("by_number/values", "by_name/values", "both/1", "some"), -X)
    np.testing.assert_equal(saved, expected | negated)


def test_check_finds_a_fault_behind_a_map():
    with mock.patch.dict(nxrt.custom_ops._defined):
        nxrt.elementwise("", "Neg")(lambda x: x)
        found = nxrt.check(OUTPUTS, claim="all")
    assert [x.name for x in found.outputs if x.ok] == [
        "none"
    ] and found.first_mismatch.op_type == "Neg"


@pytest.mark.parametrize("texts", [np.array(["1.5", "-2"]), np.array([b"1.5", b"-2"])])
def test_run_reads_each_kind_of_input(tmp_path, monkeypatch, capsys, texts):
    monkeypatch.chdir(tmp_path)
    onnx.save(INPUTS, "m.onnx")
    np.save("texts.npy", texts)
    pairs = onnx.helper.make_map(
        "", onnx.TensorProto.STRING, [b"b"], numpy_helper.from_list([np.array(2.5, np.float32)])
    )
    protos = numpy_helper.from_list([X, -X]), pairs, numpy_helper.from_optional(X[0, :2])
    for number, proto in enumerate(protos, 1):
        (tmp_path / f"input_{number}.pb").write_bytes(proto.SerializeToString())
    assert main(["run", "m.onnx", "-i", "texts.npy", "-i", ".", "--output", "out.npz"]) == 0
    expected = {"y": [-1.5, 2], "joined": np.vstack([X, -X]), "vector": [[0, 2.5]], "given": True}
    np.testing.assert_equal(dict(np.load("out.npz")), expected)
    assert main(["run", "m.onnx"]) == 2
    assert "cannot generate 'rows'" in capsys.readouterr().err


def test_an_error_is_found_inside_any_kind():
    assert relative_error([[{"a": 3.0}]], [[{"a": 2.0}]]) == 0.5
    for ours, theirs in [
        ([{"a": 2.0}], [{"b": 2.0}]),
        (np.array(["a"], object), np.array(["b"], object)),
        ([X], [X, X]),
        (None, X),
    ]:
        assert relative_error([ours], [theirs]) == math.inf
        assert relative_error([ours], [ours]) == 0
