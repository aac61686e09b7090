"""Bodies of ops that are functions, which ORT copies when it expands them."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.ep.bodies import WAIT_KEY
from tests.options.support import by_devices, by_session, configured
from tests.support import ORT_RELEASE, assert_close, assignment, on_ort, parse, random

pytestmark = pytest.mark.skipif(ORT_RELEASE < 27, reason="ORT 1.27 first hands over such bodies")
FEEDS = {"x": random(4, 3), "c": np.array(True)}


def mapping(body, source="x", result="y"):
    return f"""rows_{result} = SplitToSequence({source})
        done_{result} = SequenceMap(rows_{result}) <body =
            one (float[?, 3] {result}_in) => (float[?, 3] {result}_out) {{ {body} }}>
        {result} = ConcatFromSequence<axis = 0>(done_{result})"""


def branching(then, result, source):
    return f"""{result} = If(c) <then_branch = t () => (float[?, 3] p) {{ {then} }},
        else_branch = e () => (float[?, 3] q) {{ q = Neg({source}) }}>"""


def model(nodes):
    return parse(f"g (float[n, 3] x, bool c) => (float[n, 3] y) {{ {nodes} }}", w=random(3))


BRANCH_INSIDE = model(mapping(branching("p = Relu(y_in)", "y_out", "y_in")))
MODELS = {
    "plain": model(mapping("y_out = Relu(y_in)")),
    "outer weight": model(mapping("y_out = Mul(y_in, w)")),
    "branch inside": BRANCH_INSIDE,
    "inside a branch": model(branching(mapping("p_out = Relu(p_in)", "x", "p"), "y", "x")),
}


def assert_agrees(session, subject):
    assert nxrt.get_ep_name() in assignment(session)
    assert_close(session.run(None, FEEDS), on_ort(subject, FEEDS))


@pytest.mark.parametrize("name", MODELS)
def test_the_body_of_sequence_map_runs_on_nxrt(name):
    assert_agrees(by_session(MODELS[name], configured()), MODELS[name])


@pytest.mark.parametrize("is_expanded_early", [True, False])
def test_a_body_that_is_passed_to_a_models_own_function(is_expanded_early):
    subject = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (float[n, 3] x, bool c) => (float[3] y) {
            y = own.Either(c) <body = t () => (float[3] p) {
                k = Constant<value_floats = [1.0, -2.0, 3.0]>() p = Relu(k) }> }
        <domain: "own", opset_import: ["": 21]>
        Either <body> (condition) => (result) {
            result = If(condition) <then_branch: graph = @body, else_branch: graph = @body> }""")
    entries = {"session.disable_aot_function_inlining": str(int(not is_expanded_early))}
    assert_agrees(by_session(subject, configured(entries)), subject)


def test_through_orts_own_interface_a_body_two_levels_down_needs_a_config_entry():
    assert_agrees(by_devices(MODELS["plain"], configured()), MODELS["plain"])
    with pytest.raises(Fail, match=f"SequenceMap.*{WAIT_KEY}"):
        by_devices(BRANCH_INSIDE, configured())
    assert_agrees(by_devices(BRANCH_INSIDE, configured({WAIT_KEY: "1"})), BRANCH_INSIDE)
