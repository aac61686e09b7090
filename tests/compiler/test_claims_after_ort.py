"""Nodes are claimed although ORT cannot tell the rank of their inputs."""

import numpy as np
import pytest

import nxrt
from tests.support import (
    assert_close,
    assignment,
    check,
    mixed_session,
    on_ort,
    parse,
    random,
    variant_counts,
)
from tests.versions import reads_outer_values

HIDE_RANK = "s = Shape(x) k = Shape(s) t = Slice(s, zero, k) h = Reshape(x, t)"
"""`h` is `x`. ORT does not evaluate the length of `t`, and nxrt does."""
CONSTANTS = {"zero": np.array([0]), "keep": np.array([True, False, True])}


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("r = NonZero(h)", (2, None)),
        ("r = Compress<axis=-1>(h, keep)", ("n", None)),
        ("r = Compress(h, keep)", (None,)),
        ("r, i, j, c = Unique<axis=0>(h)", (None, 3)),
        ("r = RandomNormalLike<scale=1e-12, mean=2.0>(h)", ("n", 3)),
        ("r = RandomUniformLike<low=3.0, high=3.0>(h)", ("n", 3)),
        ("r = Multinomial<sample_size=5, seed=1.0>(h)", ("n", 5)),
    ],
)
def test_what_follows_a_declined_op_is_claimed_in_one_variant(nodes, shape):
    text = f"g (float[n, 3] x) => (float[] y) {{ {HIDE_RANK} {nodes} y = Cast<to=1>(r) }}"
    model = parse(text, **CONSTANTS)
    session, provider = mixed_session(model, claim="all")
    assert assignment(session)["CPUExecutionProvider"] == [[model.graph.node[4].op_type]]
    assert ["Cast"] in assignment(session)[nxrt.get_ep_name()]
    last = provider.partitions[-1].graph
    declared = last.types["r"].shape
    assert tuple(n if n == "n" or isinstance(n, int) else None for n in declared) == shape
    for rows in (4, 2, 7)[: 1 if "Multinomial" in nodes else 3]:
        feeds = {"x": np.maximum(random(rows, 3), 0)}
        assert_close(session.run(None, feeds), on_ort(model, feeds))
    assert [len(partition.variants) for partition in provider.partitions] == [1, 1]


def test_a_scalar_that_is_reduced_from_data_can_set_a_size():
    text = "g (int64[n] x) => (int64[?] y) { m = ReduceMax<keepdims=0>(x) y = Range(a, m, b) }"
    model = parse(text, a=np.int64(0), b=np.int64(1))
    check(model, *({"x": np.arange(n)} for n in (3, 9)))


def squeezed(rest, **constants):
    """PyTorch's export of `x.squeeze(-1)`, as `q`."""
    text = f"""g (float[n, 4, t] x) => (float[] y) {{
        s = Shape<start=2>(x)
        c = Equal(s, one)
        q = If(c) <
            then_branch = yes () => (a) {{ a = Squeeze(x, last) }},
            else_branch = no () => (b) {{ b = Identity(x) }}>
        {rest}
    }}"""
    return parse(text, one=np.array([1]), last=np.array([-1]), **constants)


@reads_outer_values
@pytest.mark.parametrize(("order", "length"), [([1, 0], 1), ([2, 1, 0], 5)])
def test_an_if_gives_the_rank_that_later_nodes_need(order, length):
    model = squeezed(f"r = Neg(q) y = Transpose<perm={order}>(r)")
    feeds = [{"x": random(n, 4, length)} for n in (1, 3)]
    check(model, *feeds)
    assert variant_counts(model, feeds) == [1]


@reads_outer_values
def test_the_rank_that_was_not_guessed_gets_a_variant():
    model, feeds = squeezed("y = Neg(q)"), [{"x": random(2, 4, t)} for t in (1, 3, 5)]
    check(model, *feeds)
    assert [variant_counts(model, feeds[:count]) for count in (1, 3)] == [[1], [2]]


@reads_outer_values
def test_a_branch_that_is_not_taken_sets_no_rule_on_sizes():
    """As in a voice detector, which has one branch for each sample rate."""
    model = parse(
        """g (float[n, m] x, int64 rate) => (float[] y) {
            c = Equal(rate, high)
            y = If(c) <
                then_branch = yes () => (a) { a = MatMul(x, long) },
                else_branch = no () => (b) { b = MatMul(x, short) }>
        }""",
        high=np.int64(16000),
        long=random(16, 8),
        short=random(8, 8),
    )
    feeds = [{"x": random(2, rate // 1000), "rate": np.array(rate)} for rate in (16000, 8000)]
    session = check(model, *feeds)
    assert variant_counts(model, feeds) == [1]
    with pytest.raises(Exception, match="the inner sizes differ"):
        session.run(None, {"x": random(2, 8), "rate": np.array(16000)})
