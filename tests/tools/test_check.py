import json
import math

import numpy as np
import pytest

import nxrt
from nxrt.ops import registry
from nxrt.tools.checking import _compare
from nxrt.tools.report.base import to_json
from tests.support import parse, random
from tests.tools import models

MODEL = parse(
    """g (float[N] x) => (float[N] y) {
        a = Abs(x) b = Neg(a) c = Exp(b) d = Sqrt(c) y = Neg(d)
    }"""
)


@pytest.fixture
def break_op(monkeypatch):
    def replace(op_type, function):
        monkeypatch.setitem(registry.OPS, ("", op_type), [])
        registry.op(op_type)(function)

    return replace


def test_a_sound_model_passes():
    found = nxrt.check(MODEL, {"x": random(9)})
    assert found and (found.claimed, found.first_mismatch) == (5, None)
    assert [(x.name, x.type) for x in found.outputs] == [("y", "float32[9]")]


@pytest.mark.parametrize(("op_type", "name"), [("Abs", "abs0"), ("Neg", "neg1"), ("Sqrt", "sqrt3")])
def test_finds_the_first_wrong_node(break_op, op_type, name):
    break_op(op_type, lambda x: x)
    found = nxrt.check(MODEL, strict=True)
    culprit = found.first_mismatch
    assert not found and (culprit.name, culprit.op_type) == (name, op_type)
    assert culprit.error_before < 1e-6 < 0.01 < culprit.error
    assert f"the {op_type} '{name}'" in str(found)
    assert nxrt.check(MODEL, exclude_ops=op_type, claim="all")


def test_the_tolerance_can_be_set(break_op):
    break_op("Sqrt", lambda x: x)
    assert nxrt.check(MODEL, tolerance=0.9)


def test_a_run_that_fails_is_a_mismatch(break_op):
    break_op("Neg", lambda x: x / (x - x))
    found = nxrt.check(parse("g (int32[N] x) => (int32[N] y) { a = Abs(x) y = Neg(a) }"))
    assert "zero" in found.failure and found.first_mismatch.name == "neg1"
    assert json.loads(to_json(found.to_dict()))["first_mismatch"]["error"] == "inf"


def test_claiming_nothing_proves_nothing():
    found = nxrt.check(models.layer(), include_ops="Conv")
    assert not found and "claimed no node" in str(found)


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        ("g (float[N] x) => (float[N] y) { y = Neg(x) }", {"x": random(0)}),
        ("g (float[N] x) => (float[N] y) { y = Sqrt(x) }", {"x": -abs(random(3))}),
        (
            "g (float[N] x) => (float[N] y, string[2] z) { y = Neg(x) z = Cast<to = 8>(k) }",
            {"x": random(0)},
        ),
        (
            "g (float[N] x) => (seq(float[N]) y) { a = Neg(x) s = SequenceConstruct(a)"
            " y = SequenceErase(s) }",
            {},
        ),
    ],
    ids=["empty", "NaN", "only ORT's has elements", "empty sequence"],
)
def test_a_match_needs_something_to_compare(text, feeds):
    found = nxrt.check(parse(text, k=random(2)), feeds, claim="all")
    assert found.claimed and all(x.ok for x in found.outputs)
    assert not found and "Nothing was compared" in str(found) and not found.to_dict()["ok"]


def test_a_model_without_outputs_does_not_match():
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    del model.graph.output[:]
    assert not nxrt.check(model)


@models.needs_bodies
def test_nodes_in_a_branch_count_only_if_it_is_taken():
    branches = "then_branch = t () => (float[N] p) { p = Neg(x) }"
    branches += ", else_branch = e () => (float[N] q) { q = Abs(x) }"
    model = parse(f"g (float[N] x, bool c) => (float[N] y) {{ y = If(c) <{branches}> }}")
    assert nxrt.check(model, {"c": np.array(True)}, include_ops="Neg")
    assert "Nothing was compared" in str(
        nxrt.check(model, {"c": np.array(False)}, include_ops="Neg")
    )


@pytest.mark.parametrize(
    ("actual", "expected", "ok"),
    [
        (np.array([2**60]), np.array([2**60 + 1]), False),
        (np.ones(2, np.float32), np.ones(2, np.float64), False),
        (np.ones(2), np.ones((1, 2)), False),
        (np.array([math.nan]), np.array([1.0]), False),
        (np.array([math.nan, math.inf]), np.array([math.nan, math.inf]), True),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([np.ones(2)], [np.ones(2), np.ones(2)], False),
        ([{"a": 0.5}], [{"a": 0.5000001}], True),
        ([{"a": 0.5}], [{"b": 0.5}], False),
        (None, None, True),
    ],
)
def test_compares_every_kind_of_output(actual, expected, ok):
    assert _compare("y", actual, expected, None).ok == ok
