"""If, Loop and Scan inside one partition, against ORT's own."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from nxrt.bytecode import MAX_NESTING
from tests.support import (
    ORT_RELEASE,
    assert_close,
    check,
    mixed_session,
    nxrt_session,
    on_ort,
    parse,
    random,
    recorded_plans,
    variant_counts,
)
from tests.versions import reads_outer_values

TRUE, FALSE = np.array(True), np.array(False)
ZERO, ONE = np.float32(0), np.float32(1)


@reads_outer_values
def test_if_takes_a_condition_from_data_in_one_variant():
    model = parse(
        """g (float[N, 8] x) => (float[N, 8] y, float[N, 8] z) {
            h = Neg(x)
            total = ReduceSum<keepdims = 0>(h)
            c = Less(total, zero)
            r, z = If(c) <
                then_branch = yes () => (a, b) { a = MatMul(h, w) b = Identity(x) },
                else_branch = no () => (d, e) { d = Add(h, x) e = MatMul(d, w) }>
            y = Add(r, h)
        }""",
        w=random(8, 8),
        zero=ZERO,
    )
    feeds = [{"x": sign * abs(random(n, 8))} for n in (3, 1, 0) for sign in (1, -1)]
    check(model, *feeds)
    assert variant_counts(model, feeds) == [1]


@reads_outer_values
def test_branches_keep_constants_of_the_same_name_apart():
    model = parse("""g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <
            then_branch = yes () => (a) <float[2] k = {1, 2}> { a = Add(x, k) },
            else_branch = no () => (b) <float[2] k = {30, 40}> { b = Add(x, k) }>
    }""")
    check(model, *({"c": c, "x": random(2)} for c in (TRUE, FALSE)))


@reads_outer_values
def test_a_name_in_two_scopes_means_what_it_means_to_ort():
    text = """g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <
            then_branch = yes () => (a) <float[2] k = {1, 2}> { a = Add(x, k) },
            else_branch = no () => (b) { b = Add(x, k) }>
    }"""
    check(parse(text, k=np.float32([30, 40])), *({"c": c, "x": random(2)} for c in (TRUE, FALSE)))


@reads_outer_values
def test_a_condition_on_sizes_may_change_the_rank():
    model = parse(
        """g (float[N, M] x) => (y) {
            s = Shape<start = 1>(x)
            c = Equal(s, one)
            r = If(c) <
                then_branch = yes () => (a) { a = Squeeze(x, one) },
                else_branch = no () => (b) { b = Identity(x) }>
            y = Neg(r)
        }""",
        one=np.array([1]),
    )
    model.graph.output[0].type.tensor_type.elem_type = 1
    feeds = [{"x": random(*shape)} for shape in ((2, 3), (4, 1), (5, 7), (1, 1))]
    check(model, *feeds)
    assert variant_counts(model, feeds) == [2]


@reads_outer_values
def test_branches_of_different_shapes_cut_the_partition_at_their_condition():
    model = parse(
        """g (float[N] x) => (float[M] y) {
            total = ReduceSum<keepdims = 0>(x)
            c = Less(total, zero)
            y = If(c) <
                then_branch = yes () => (a) { a = Concat<axis = 0>(x, x) },
                else_branch = no () => (b) { b = Neg(x) }>
        }""",
        zero=ZERO,
    )
    feeds = [{"x": sign * abs(random(n))} for n in (3, 5) for sign in (1, -1)]
    check(model, *feeds)
    assert variant_counts(model, feeds) == [1, 2]


@pytest.mark.parametrize("condition", ["c = Identity(given)", "c = Not(given)"])
@reads_outer_values
def test_a_broken_shape_rule_matters_only_in_the_branch_that_runs(condition):
    model = parse(f"""g (bool given, float[N] x, float[M] z) => (float[N] y) {{
        {condition}
        y = If(c) <
            then_branch = yes () => (a) {{ s = Shape(x) r = Reshape(z, s) a = Add(x, r) }},
            else_branch = no () => (b) {{ b = Neg(x) }}>
    }}""")
    yes, no = (TRUE, FALSE) if "Identity" in condition else (FALSE, TRUE)
    same, different = {"x": random(3), "z": random(3)}, {"x": random(3), "z": random(4)}
    session = check(model, same | {"given": yes}, different | {"given": no})
    with pytest.raises(Fail, match=r"If node 'if1': in its body, Reshape .*cannot reshape"):
        session.run(None, different | {"given": yes})
    assert_close(session.run(None, same | {"given": no}), [-same["x"]])


@reads_outer_values
def test_an_index_is_not_checked_in_a_branch_that_does_not_run():
    model = parse("""g (bool c, float[3] x, int64[3] i) => (float[3] y) {
        y = If(c) <
            then_branch = yes () => (a) { a = Gather(x, i) },
            else_branch = no () => (b) { b = Neg(x) }>
    }""")
    feeds = {"x": random(3), "i": np.array([0, 7, 1])}
    session = check(model, feeds | {"c": FALSE})
    with pytest.raises(
        InvalidArgument, match="Gather node with output 'a': an index is out of range"
    ):
        session.run(None, feeds | {"c": TRUE})


COUNTED = """g (int64 n, bool go, float[B, 4] a0, float[B, 4] b0, float[T, B, 4] table)
    => (float[B, 4] a, float[B, 4] b, float[K, B, 4] history, int64[K] numbers) {
    a, b, history, numbers = Loop(n, go, a0, b0) <
        body = body (int64 i, bool on, float[B, 4] p, float[B, 4] q) => (still, q2, next, seen, j) {
            still = Identity(on)
            row = Gather(table, i)
            mixed = MatMul(p, w)
            next = Add(mixed, row)
            q2 = Identity(q)
            seen = Identity(next)
            j = Identity(i)
        }>
}"""


def counted_feeds(n, go=TRUE, batch=2):
    states = {"a0": random(batch, 4), "b0": random(batch, 4, seed=1)}
    return states | {"n": np.array(n), "go": go, "table": random(6, batch, 4)}


@reads_outer_values
def test_a_counted_loop_swaps_its_states_and_stacks_its_outputs():
    model = parse(COUNTED, w=random(4, 4))
    feeds = [counted_feeds(n, batch=batch) for n, batch in ((1, 2), (2, 1), (5, 3), (6, 2))]
    check(model, *feeds)
    assert variant_counts(model, feeds) == [1]


@pytest.mark.parametrize(("n", "go"), [(0, TRUE), (-3, TRUE), (4, FALSE)])
@reads_outer_values
def test_a_loop_of_no_trips_gives_its_initial_states(n, go):
    feeds = counted_feeds(n, go)
    empty = [np.zeros((0, 2, 4), np.float32), np.zeros(0, np.int64)]
    results = nxrt_session(parse(COUNTED, w=random(4, 4))).run(None, feeds)
    assert_close(results, [feeds["a0"], feeds["b0"], *empty])


@reads_outer_values
def test_an_error_in_a_late_iteration_names_the_node_and_leaves_the_session_working():
    model = parse(COUNTED, w=random(4, 4))
    session = nxrt_session(model)
    with pytest.raises(InvalidArgument, match=r"Gather node with output 'row': .*out of range"):
        session.run(None, counted_feeds(7))
    assert_close(session.run(None, counted_feeds(3)), on_ort(model, counted_feeds(3)))


@pytest.mark.parametrize("limit", ['""', "n", "computed"])
def test_a_loop_ends_on_a_condition_from_data(limit):
    model = parse(
        f"""g (int64 n, float m, float[N] x) => (float[N] y) {{
            computed = Cast<to = 7>(m)
            y = Loop({limit}, "", x) <body = body (int64 i, bool on, float[N] v) => (more, twice) {{
                twice = Add(v, v)
                total = ReduceSum<keepdims = 0>(twice)
                more = Less(total, bound)
            }}>
        }}""",
        bound=np.float32(100),
    )
    feeds = [
        {"n": np.array(n), "m": np.array(n, np.float32), "x": np.full(size, 1, np.float32)}
        for n in (0, 1, 2, 3, 50)
        for size in (1, 3, 200)
    ]
    check(model, *feeds)
    assert variant_counts(model, feeds) == [1]


@reads_outer_values
def test_sizes_inside_a_body_may_follow_the_counter():
    model = parse(
        """g (int64 n, float[T, 3] x) => (float[K, 3] sums) {
            sums = Loop(n, "") <body = body (int64 i, bool on) => (still, total) {
                still = Identity(on)
                stop = Add(i, one)
                prefix = Slice(x, first, stop)
                square = MatMul(prefix, w)
                total = ReduceSum<keepdims = 0>(square, first)
            }>
        }""",
        one=np.array([1]),
        first=np.array([0]),
        w=random(3, 3),
    )
    check(model, *({"n": np.array(n), "x": random(t, 3)} for n, t in ((4, 4), (9, 6), (70, 70))))


@reads_outer_values
def test_scan_outputs_that_change_shape_are_an_error():
    model = parse(
        """g (int64 n, float[T] x) => (float[K, W] rows) {
            rows = Loop(n, "") <body = body (int64 i, bool on) => (still, pair) {
                still = Identity(on)
                start = Mul(i, two)
                stop = Add(start, two)
                pair = Slice(x, start, stop)
            }>
        }""",
        two=np.array([2]),
    )
    session = check(model, {"n": np.array(3), "x": random(6)})
    with pytest.raises(Fail, match="Loop node 'loop0': a scan output has shape"):
        session.run(None, {"n": np.array(3), "x": random(5)})


@reads_outer_values
def test_bodies_nest_and_see_every_outer_scope():
    model = parse(
        """g (int64 n, float[N] x) => (float[N] y) {
            h = Tanh(x)
            y = Loop(n, "", x) <body = outer (int64 i, bool on, float[N] v) => (still, next) {
                still = Identity(on)
                scaled = Mul(v, half)
                last, steps = Loop(i, "", scaled) <
                    body = inner (int64 j, bool go, float[N] u) => (again, u2, step) {
                        again = Identity(go)
                        early = Less(j, two)
                        u2 = If(early) <
                            then_branch = yes () => (a) { a = Add(u, h) },
                            else_branch = no () => (b) { b = Sub(scaled, u) }>
                        step = Mul(u2, half)
                    }>
                total = ReduceSum<keepdims = 0>(steps, first)
                next = Add(last, total)
            }>
        }""",
        half=np.float32(0.5),
        two=np.array(2),
        first=np.array([0]),
    )

    def oracle(_, feeds):
        v, h = feeds["x"], np.tanh(feeds["x"])
        for i in range(feeds["n"]):
            u = scaled = v / 2
            total = 0
            for j in range(i):
                u = u + h if j < 2 else scaled - u
                total = total + u / 2
            v = u + total
        return [v]

    feeds = [{"n": np.array(n), "x": random(size)} for n, size in ((1, 3), (5, 19), (4, 0))]
    check(model, *feeds, oracle=oracle)


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", scan_input_directions = [1, 0], scan_output_directions = [0, 1]",
        ", scan_input_axes = [1, -2], scan_output_axes = [-1, 1], scan_output_directions = [1, 0]",
    ],
)
def test_scan_follows_its_axes_and_directions(attributes):
    inputs = "float[B, T, 5] x, float[B, T, 5] z" if "axes" in attributes else ""
    model = parse(f"""g (float[B, 5] h0, {inputs or "float[T, B, 5] x, float[T, B, 5] z"})
        => (float[B, 5] h, float[?, ?, ?] y, float[?, ?, ?] old) {{
        h, y, old = Scan(h0, x, z) <num_scan_inputs = 2{attributes},
            body = body (float[B, 5] s, float[B, 5] a, float[B, 5] b) => (next, out, before) {{
                decayed = Mul(s, a)
                next = Add(decayed, b)
                out = Tanh(next)
                before = Identity(s)
            }}>
    }}""")
    feeds = []
    for batch, steps in ((2, 3), (1, 1), (7, 4)):
        shape = (batch, steps, 5) if inputs else (steps, batch, 5)
        feeds.append({"h0": random(batch, 5), "x": random(*shape), "z": random(*shape, seed=1)})
    with recorded_plans() as plans:
        session = nxrt_session(model)
        planned = len(plans)
        for each in feeds:
            assert_close(session.run(None, each), on_ort(model, each))
    assert len(plans) == planned


def test_scan_checks_the_lengths_and_takes_a_length_of_zero():
    model = parse("""g (float[2] h0, float[T, 2] x, float[U, 2] z) => (float[2] h, float[T, 2] y) {
        h, y = Scan(h0, x, z) <num_scan_inputs = 2,
            body = body (float[2] s, float[2] a, float[2] b) => (next, out) {
                next = Add(s, a) out = Add(s, b)
            }>
    }""")
    session, empty = nxrt_session(model), random(0, 2)
    with pytest.raises(Fail, match=r"Scan node 'scan0': .* differ in length: \[3, 4\]"):
        session.run(None, {"h0": random(2), "x": random(3, 2), "z": random(4, 2)})
    assert_close(session.run(None, {"h0": random(2), "x": empty, "z": empty}), [random(2), empty])


def test_the_first_version_of_scan_runs_each_sample_apart():
    text = """g (float[B, 2] h0, float[B, T, 2] x) => (float[B, 2] h, float[B, T, 2] y) {
        h, y = Scan("", h0, x) <num_scan_inputs = 1, directions = [1],
            body = body (float[2] s, float[2] a) => (float[2] next, float[2] out) {
                next = Add(s, a) out = Mul(next, a)
            }>
    }"""
    check(parse(text, opset=8), {"h0": random(3, 2), "x": random(3, 4, 2)})


DECLINED = {
    "may change shape": """g (int64 n, float[N] x) => (float[M] y) {
        y = Loop(n, "", x) <body = body (int64 i, bool on, float[?] v) => (still, longer) {
            still = Identity(on) t = Tanh(v) longer = Concat<axis = 0>(t, x)
        }>
    }""",
    "depends on a condition": """g (int64 n, float[N] x) => (float[N] z, float[K, N] y) {
        z, y = Loop(n, "", x) <body = body (int64 i, bool on, float[N] v) => (more, t, seen) {
            t = Tanh(v) total = ReduceSum<keepdims = 0>(t) more = Less(one, total) seen = Neg(t)
        }>
    }""",
    "in its body, NonZero node": """g (int64 n, float[N] x) => (float[N] y) {
        y = Loop(n, "", x) <body = body (int64 i, bool on, float[N] v) => (still, next) {
            still = Identity(on) t = Tanh(v) places = NonZero(t) count = Cast<to = 1>(places)
            total = ReduceSum<keepdims = 0>(count) next = Add(t, total)
        }>
    }""",
}


@pytest.mark.skipif(ORT_RELEASE < 25, reason="this ORT cannot fuse nodes in bodies")
@pytest.mark.parametrize("reason", DECLINED)
def test_a_declined_loop_has_a_reason_and_its_body_is_still_claimed(reason):
    model, feeds = parse(DECLINED[reason], one=ONE), {"n": np.array(3), "x": abs(random(4))}
    session, provider = mixed_session(model, claim="all")
    [loop] = (each for each in provider.declined if each.node.op_type == "Loop")
    assert reason in loop.reason
    assert "Tanh" in {n.op_type for each in provider.partitions for n in each.graph.nodes}
    assert_close(session.run(None, feeds), on_ort(model, feeds))


def nested_ifs(depth):
    text = "v0 = Neg(x)"
    for level in range(1, depth + 1):
        text = f"""v{level} = If(c) <
            then_branch = yes{level} () => (float[2] v{level - 1}) {{ {text} }},
            else_branch = no{level} () => (float[2] e{level}) {{ e{level} = Identity(x) }}>"""
    return parse(f"g (bool c, float[2] x) => (float[2] v{depth}) {{ {text} }}")


@reads_outer_values
def test_nesting_is_native_up_to_its_limit_and_declined_beyond():
    feeds = {"c": TRUE, "x": random(2)}
    check(nested_ifs(MAX_NESTING), feeds, feeds | {"c": FALSE})
    session, provider = mixed_session(nested_ifs(MAX_NESTING + 1))
    [outermost] = provider.declined
    assert f"more than {MAX_NESTING} levels deep" in outermost.reason
    assert_close(session.run(None, feeds), [-feeds["x"]])


def test_outer_values_give_the_right_result_on_every_release_of_ort():
    model, feeds = parse(COUNTED, w=random(4, 4)), counted_feeds(3)
    session, provider = mixed_session(model)
    assert_close(session.run(None, feeds), on_ort(model, feeds))
    reasons = [each.reason for each in provider.declined if each.node.op_type == "Loop"]
    assert reasons == ["a body that reads outer values needs ORT 1.27 or newer"] * (
        ORT_RELEASE < 27
    )
