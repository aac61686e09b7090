"""Small models that reach each part of the provider, and proofs that a session of one works."""

import numpy as np

import nxrt
from nxrt.epcontext import fingerprints
from tests.support import ORT_RELEASE, assert_close, assignment, parse, random, session_options

# Tests wait for these to be planned, also in child processes, which do not read conftest.py.
fingerprints.FEWEST_NODES = 80

# ORT runs the NonZero nodes, which leaves three partitions.
THREE_PARTS = parse(
    """g (float[N] x) => (float[?] y) {
        a = Relu(x) i = NonZero(a) j = Squeeze(i, axes) b = Gather(x, j) c = Sub(b, one)
        d = Relu(c) k = NonZero(d) l = Squeeze(k, axes) y = Gather(c, l)
    }""",
    axes=np.array([0]),
    one=np.float32(1),
)

# Each value of `axes` makes a run build a variant.
VARYING = parse("g (float[N, M] x, int64[1] axes) => (y) { y = Unsqueeze(x, axes) }")
VARYING.graph.output[0].type.tensor_type.elem_type = 1

LOOP = parse("""g (int64 n, float[4] x) => (float[4] y) {
    y = Loop(n, "", x) <body = body (int64 i, bool on, float[4] v) => (still, next) {
        still = Identity(on) next = Neg(v)
    }>
}""")

# ORT runs the If, so the partition in its body is built last, when ORT asks for its state.
IN_BODY = parse("""g (bool c, float[N] x) => (int64[1, ?] y) {
    y = If(c) <
        then_branch = yes () => (int64[1, ?] i) { a = Relu(x) i = NonZero(a) },
        else_branch = no () => (int64[1, ?] j) { j = NonZero(x) }>
}""")


def three_parts(options=None):
    return nxrt.session(THREE_PARTS, options or session_options(), claim="all")


def check_three_parts(session):
    x = 2 * random(40)
    assert_close(session.run(None, {"x": x}), [x[x > 1] - 1])
    assert len(assignment(session)[nxrt.get_ep_name()]) == 3
    assert session.get_providers()[0] == nxrt.get_ep_name()


def in_body():
    return nxrt.session(IN_BODY, session_options(), claim="all")


def check_in_body(session):
    results = session.run(None, {"c": np.array(True), "x": random(40)})
    assert_close(results, [np.argwhere(random(40) > 0).T])
    claimed = [["Relu"]] if ORT_RELEASE >= 25 else []
    assert assignment(session).get(nxrt.get_ep_name(), []) == claimed


def varying_feeds(axis):
    return {"x": random(5, 6), "axes": np.array([axis])}


def check_varying(session, axis):
    assert_close(session.run(None, varying_feeds(axis)), [np.expand_dims(random(5, 6), axis)])


def loop_feeds(trips):
    return {"n": np.array(trips), "x": random(4)}
