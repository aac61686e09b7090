"""By default nxrt leaves to ORT what would lose more at its borders than it gains."""

import numpy as np
import pytest

import nxrt
from tests.support import assert_close, assignment, on_ort, parse, random, session_options

NXRT = nxrt.get_ep_name()
CONVOLUTIONS = parse(
    """g (float[1, 16, 32, 32] x) => (y) {
        a = Conv(x, w)
        b = Relu(a)
        y = Conv(b, w)
    }""",
    w=random(16, 16, 1, 1),
)


def claimed(model, feeds, **options):
    session = nxrt.session(model, session_options(), **options)
    assert_close(session.run(None, feeds), on_ort(model, feeds))
    return sorted(op for ops in assignment(session).get(NXRT, []) for op in ops)


@pytest.mark.parametrize(("excluded", "rest"), [("Conv", ["Relu"]), ("Relu", ["Conv", "Conv"])])
def test_a_losing_fragment_is_taken_only_on_request(excluded, rest):
    feeds = {"x": random(1, 16, 32, 32)}
    assert claimed(CONVOLUTIONS, feeds, exclude_ops=excluded) == []
    assert claimed(CONVOLUTIONS, feeds, exclude_ops=excluded, claim="all") == rest
    reasons = {
        x.op_type: x.reason for x in nxrt.explain(CONVOLUTIONS, exclude_ops=excluded).declined
    }
    assert f"border with ORT's {excluded}" in reasons[rest[0]]


def test_a_chain_that_fuses_is_worth_its_borders():
    text = """g (float[1, 16, 32, 32] x) => (y) {
        a = Conv(x, w)
        b = Abs(a)
        c = Sqrt(b)
        d = Tanh(c)
        e = Mul(d, a)
        y = Conv(e, w)
    }"""
    model, feeds = parse(text, w=random(16, 16, 1, 1)), {"x": random(1, 16, 32, 32)}
    assert claimed(model, feeds, exclude_ops="Conv") == ["Abs", "Mul", "Sqrt", "Tanh"]


def test_a_lone_reshape_is_free_in_ort_unless_it_is_the_whole_graph():
    feeds, shape = {"x": random(64, 64)}, np.array([32, 128])
    between = "g (float[64, 64] x) => (y) { a = Abs(x) b = Reshape(a, shape) y = Abs(b) }"
    assert claimed(parse(between, shape=shape), feeds, exclude_ops="Abs") == []
    alone = "g (float[64, 64] x) => (y) { y = Reshape(x, shape) }"
    assert claimed(parse(alone, shape=shape), feeds) == ["Reshape"]
