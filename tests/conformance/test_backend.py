"""The interface that ONNX's test runner uses, and the page of operators."""

import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper
from onnx.backend.test import runner
from onnx.backend.test.case.test_case import TestCase

from nxrt import backend
from scripts import operators_page
from tests import support

X = support.random(3, 4)


def test_the_standard_runner_drives_the_backend():
    model, _ = support.one_node("Neg", X)
    found = [
        TestCase(name, name, None, None, model, [([X], [y])], "node", 1e-3, 1e-7)
        for name, y in (("test_right", -X), ("test_wrong", X))
    ]
    with mock.patch.object(runner, "load_model_tests", lambda kind: found * (kind == "node")):
        suite = onnx.backend.test.BackendTest(backend, __name__).test_suite
    # Python 3.12.1 leaves skipped tests out of `testsRun`.
    result, passed = unittest.TestResult(), []
    result.addSuccess = passed.append
    suite.run(result)
    assert [test.id().rpartition(".")[2] for test in passed] == ["test_right_cpu"]
    assert [test.id().rpartition(".")[2] for test, _ in result.failures] == ["test_wrong_cpu"]
    assert (len(result.skipped), result.errors) == (2, [])


def test_run_node_names_its_outputs():
    outputs = backend.run_node(helper.make_node("Clip", ["x", "", "max"], ["y"]), [X, X[0, 0]])
    np.testing.assert_array_equal(outputs["y"], np.minimum(X, X[0, 0]))


def test_fallback_is_off_unless_asked_for():
    model, _ = support.one_node("NonZero", X)
    with pytest.raises(Exception, match="nxrt declined"):
        backend.prepare(model)
    np.testing.assert_array_equal(backend.run_model(model, X, strict=False)[0], X.nonzero())


def test_the_wrong_number_of_inputs_is_an_error():
    with pytest.raises(ValueError, match=r"takes the inputs \['x0'\], but got 2"):
        backend.run_model(support.one_node("Neg", X)[0], [X, X])


def test_the_page_of_operators_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text("utf-8") == operators_page.markdown(), (
        "run `python scripts/operators_page.py`"
    )
