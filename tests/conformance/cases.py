"""ONNX's node tests, how each fares on nxrt with fallback off, and how each is expected to."""

import functools
import pickle
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from nxrt import backend, dtypes
from nxrt.system.files import cache_folder, write_atomically
from tests import support

EXPECTED = Path(__file__).with_name("expected.txt")
_HEADER = """\
# The node tests that do not pass, as `name | outcome | cause`. Every other one must.
# `python -m tests.conformance --update` rewrites the declined and unloadable ones.
# Write a faulty one by hand: the test's own tolerance or expected value is at fault.
"""
NEWEST_OPSET = 28
"""The last that ORT loads."""
_RANDOM_OPS = re.compile("Random|Bernoulli|Multinomial")


@dataclass(frozen=True)
class Case:
    name: str
    op_type: str
    """For the expansion of a function, the function's."""
    model: bytes
    data_sets: list
    rtol: float
    atol: float


@dataclass(frozen=True)
class Outcome:
    kind: str
    """passed, declined, unloadable (ORT rejects the model), wrong, error, or listed as faulty."""
    cause: str = ""

    def satisfies(self, expected):
        return self.kind == ("wrong" if expected.kind == "faulty" else expected.kind)


PASSED = Outcome("passed")


def _is_in_scope(case):
    """Deterministic, on whole-byte tensors, in an opset that ORT loads."""
    graph = case.model.graph
    return (
        all(dtypes.from_code(x.type.tensor_type.elem_type) for x in (*graph.input, *graph.output))
        and all(opset.version <= NEWEST_OPSET for opset in case.model.opset_import)
        and not any(_RANDOM_OPS.match(node.op_type) for node in graph.node)
        and not re.fullmatch("test_training_dropout(_default)?(_mask)?", case.name)
    )


def _arrays(values):
    is_proto = onnx.TensorProto
    return [np.asarray(onnx.numpy_helper.to_array(x) if type(x) is is_proto else x) for x in values]


def _collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    op_types = {case.name: case.model.graph.node[0].op_type for case in found}
    return [
        Case(
            case.name,
            op_types[re.sub(r"_expanded(_ver\d+)?$", "", case.name)],
            case.model.SerializeToString(),
            [(_arrays(inputs), _arrays(outputs)) for inputs, outputs in case.data_sets],
            case.rtol,
            case.atol,
        )
        for case in filter(_is_in_scope, found)
    ]


@functools.cache
def all_cases():
    """Collecting takes seconds, so the result is kept in the cache folder."""
    path = cache_folder() / f"node-tests-{onnx.__version__}-{NEWEST_OPSET}.pickle"
    if not path.exists():
        write_atomically(path, pickle.dumps(_collect()))
    return pickle.loads(path.read_bytes())


def _compare(actual, expected, case):
    """As ONNX's runner does, but integers must be exact."""
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype, f"gave {got.dtype} for {wanted.dtype}"
        assert got.shape == wanted.shape, f"gave the shape {got.shape} for {wanted.shape}"
        if got.dtype.kind in "iub":
            np.testing.assert_array_equal(got, wanted)
        else:
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)


def _one_line(text):
    text = str(text).strip()
    return " ".join((text.rpartition("\n")[2] if "Traceback" in text else text).split())[:300]


def _refusal(error):
    before, found, declines = str(error).partition("nxrt declined:")
    if found:
        first = declines.strip().partition("\n")[0] or "no reason was given"
        return Outcome("declined", _one_line(re.sub(" node .*?': ", ": ", first)))
    is_ours = "nxrt" in before.lower() or type(error).__module__ == "builtins"
    return Outcome("error" if is_ours else "unloadable", _one_line(before.rpartition(" : ")[2]))


def run(case):
    try:
        prepared = backend.prepare(case.model, sess_options=support.session_options(optimize=True))
    except Exception as error:
        return _refusal(error)
    try:
        for inputs, outputs in case.data_sets:
            _compare(prepared.run(inputs), outputs, case)
    except Exception as error:
        return Outcome("wrong" if isinstance(error, AssertionError) else "error", _one_line(error))
    return PASSED


def read_expected():
    rows = (line.split(" | ", 2) for line in EXPECTED.read_text().splitlines() if line[0] != "#")
    return {name: Outcome(kind, cause) for name, kind, cause in rows}


def write_expected(outcomes):
    rows = (f"{name} | {each.kind} | {each.cause}\n" for name, each in sorted(outcomes.items()))
    EXPECTED.write_text(_HEADER + "".join(rows))
