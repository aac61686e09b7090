"""Which nodes are claimed, why the others are not, and how the claims are grouped."""

import itertools
import random as python_random
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import nxrt
from nxrt.compiler.claim.partition import find_claims
from nxrt.compiler.lowering import MAX_RANK
from nxrt.dtypes import DType
from nxrt.graph import Graph, Node, ValueType
from nxrt.ops import registry
from tests.support import (
    IR_VERSION,
    assert_all_on_nxrt,
    assert_close,
    assignment,
    check,
    mixed_session,
    nxrt_session,
    on_ort,
    one_node,
    parse,
    random,
)

NXRT, CPU = nxrt.get_ep_name(), "CPUExecutionProvider"
AROUND_NONZERO = """g (float[N] x) => (float[K] y) {
    positive = Relu(x)
    places = NonZero(positive)
    flat = Squeeze(places, axes)
    kept = Gather(x, flat)
    y = Neg(kept)
}"""


def test_nonzero_stays_with_ort_between_two_partitions():
    model = parse(AROUND_NONZERO, axes=np.array([0]))
    session, provider = mixed_session(model, claim="all")
    assert assignment(session) == {
        NXRT: [["Relu"], ["Squeeze", "Gather", "Neg"]],
        CPU: [["NonZero"]],
    }
    assert [each.node.name for each in provider.declined] == ["nonzero1"]
    for x in (random(9), -abs(random(4)), random(0), random(1)):
        assert_close(session.run(None, {"x": x}), [-x[x > 0]])
    assert [len(partition.variants) for partition in provider.partitions] == [1, 1]


def test_the_proof_of_assignment_can_fail():
    model = parse(AROUND_NONZERO, axes=np.array([0]))
    with pytest.raises(AssertionError, match=CPU):
        assert_all_on_nxrt(mixed_session(model, claim="all")[0])
    with pytest.raises(Exception, match="NonZero node 'nonzero1': "):
        nxrt_session(model)


def without_rank(model):
    model.graph.input[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (parse("g (string[2] x) => (string[2] y) { y = Identity(x) }"), "'x' is a string tensor"),
        (
            parse("g (seq(float[2]) x) => (seq(float[2]) y) { y = Identity(x) }"),
            "'x' is a sequence",
        ),
        (
            without_rank(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")),
            "the rank of 'x' is unknown: declare its shape",
        ),
        (
            # ORT 1.24's shape inference crashes on a constant axis that is stored as raw data.
            parse("g (float[2] x, int32 a) => (y) { y = com.microsoft.ExpandDims(x, a) }"),
            "nxrt has no lowering for com.microsoft.ExpandDims",
        ),
        (one_node("Neg", np.zeros((1,) * (MAX_RANK + 1), "f"))[0], f"more than {MAX_RANK} axes"),
    ],
)
def test_a_declined_node_has_a_reason(model, reason):
    session, provider = mixed_session(model)
    [declined] = provider.declined
    assert reason in declined.reason
    assert list(assignment(session)) == [CPU]


def test_a_tensor_of_the_highest_rank_is_claimed():
    x = random(2, 3, *[1] * (MAX_RANK - 3), 5)
    check(*one_node("Transpose", x, symbolic=True), oracle=lambda *_: [x.T])


VECTOR = ValueType(DType.float32, ("N",))


def graph_of(nodes):
    names = {name for node in nodes for name in (*node.inputs, *node.outputs)}
    return Graph(nodes, ("x",), nodes[-1].outputs, dict.fromkeys(names, VECTOR), {})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attributes": {"unheard_of": 1}}, "its attribute 'unheard_of' is not supported"),
        ({"version": 999}, "version 999 of Neg is not supported"),
        ({"inputs": ("x", "x")}, "its inputs or attributes are not supported"),
        ({"outputs": ("y", "z")}, "its output 1 ('z') is not supported"),
        ({"assigned_to": "Other"}, "it belongs to Other"),
    ],
)
def test_what_an_op_does_not_expect_is_declined(changes, reason):
    usual = {"version": 13, "inputs": ("x",), "outputs": ("y",)}
    claims = find_claims(graph_of([Node("n", "Neg", "", **usual | changes)]), take_all=True)
    assert not claims.partitions
    assert reason in claims.declined[0].reason


def test_a_fault_in_an_op_leaves_its_node_to_ort(monkeypatch):
    monkeypatch.setitem(registry.OPS, ("", "Neg"), [])
    registry.op("Neg")(lambda x: x.shape[7])
    model, feeds = one_node("Neg", random(3))
    session, provider = mixed_session(model)
    assert "internal error in nxrt" in provider.declined[0].reason
    assert_close(session.run(None, feeds), [-feeds["x0"]])


def random_dag(seed, count):
    rng, nodes, names = python_random.Random(seed), [], ["x"]
    for i in range(count):
        inputs = tuple(rng.choice(names[-6:]) for _ in range(2))
        op_type = "Unknown" if rng.random() < 0.25 else "Add"
        nodes.append(Node(f"n{i}", op_type, "", 14, inputs, (f"v{i}",)))
        names.append(f"v{i}")
    return graph_of(nodes)


def has_cycle(graph, groups):
    """Whether the graph has one, once each group is fused into a node."""
    unit = {node: id(node) for node in graph.nodes} | {n: id(g) for g in groups for n in g}
    made_by = {node.outputs[0]: unit[node] for node in graph.nodes}
    edges = {(made_by.get(x), unit[node]) for node in graph.nodes for x in node.inputs}
    edges = {(a, b) for a, b in edges if a != b}
    while kept := {(a, b) for a, b in edges if any(a == end for _, end in edges)}:
        if kept == edges:
            return True
        edges = kept
    return False


def test_partitions_are_convex_acyclic_and_maximal():
    merges = 0
    for seed in range(60):
        graph = random_dag(seed, 30)
        groups = find_claims(graph, take_all=True).partitions
        claimed = sorted(node.name for group in groups for node in group)
        assert claimed == sorted(node.name for node in graph.nodes if node.op_type == "Add")
        assert not has_cycle(graph, groups)
        for a, b in itertools.combinations(groups, 2):
            merges += 1
            assert has_cycle(graph, [a + b, *(g for g in groups if g is not a and g is not b)])
    assert merges > 100


def test_control_tensors_that_are_fed_need_no_cut_and_no_new_variant():
    model = parse("""g (float[N, M] x, int64[2] shape, int64[1] start, int32[1] narrow)
        => (float[?, ?] y) {
        r = Reshape(x, shape)
        stop = Cast<to = 7>(narrow)
        y = Slice(r, start, stop)
    }""")
    cases = (((2, 6), (3, 4), 1, 3), ((5, 2), (10, 1), -4, 2**31 - 1), ((1, 1), (1, 1), 1, 0))
    feeds = [
        {
            "x": random(*given),
            "shape": np.array(shape),
            "start": np.array([start]),
            "narrow": np.int32([stop]),
        }
        for given, shape, start, stop in cases
    ]
    session, provider = mixed_session(model, strict=True)
    for each in feeds:
        assert_close(session.run(None, each), on_ort(model, each))
    assert [len(partition.variants) for partition in provider.partitions] == [1]


def test_a_control_tensor_computed_from_data_cuts_the_partition():
    model = parse(
        """g (float[N] x) => (float[?] y) {
        top = ReduceMax(x)
        stop = Cast<to = 7>(top)
        twice = Add(x, x)
        head = Slice(twice, start, stop)
        y = Neg(head)
    }""",
        start=np.array([0]),
    )
    session = check(model, *({"x": np.float32(x)} for x in ([1, 2, 0, 1], [0, 0], [9, 1, 4])))
    first, second = assignment(session)[NXRT]
    assert (set(first), second) == ({"ReduceMax", "Cast", "Add"}, ["Slice", "Neg"])


def test_a_size_computed_in_floats_is_cut_off_and_serves_every_size():
    model = parse(
        """g (float[N] x) => (float[?] y) {
        n = Shape(x)
        real = Cast<to = 1>(n)
        root = Sqrt(real)
        stop = Cast<to = 7>(root)
        head = Slice(x, start, stop)
        y = Neg(head)
    }""",
        start=np.array([0]),
    )
    session, provider = mixed_session(model, strict=True)
    for n in (1, 10, 26):
        assert_close(session.run(None, {"x": random(n)}), [-random(n)[: int(n**0.5)]])
    assert [len(partition.variants) for partition in provider.partitions] == [1, 1]


def test_axes_that_are_fed_get_a_variant_for_each_value():
    model = parse("g (float[N, M] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }")
    session, provider = mixed_session(model, strict=True)
    for axis, shape in ((0, (2, 3)), (1, (2, 3)), (0, (5, 4)), (1, (1, 7))):
        feeds = {"x": random(*shape), "axes": np.array([axis])}
        assert_close(session.run(None, feeds), [feeds["x"].sum(axis, keepdims=True)])
    assert len(provider.partitions[0].variants) == 2


def long_model(blocks):
    """Five nodes a block, with reshapes by computed shapes and values that many nodes read."""
    nodes, x = [], "x"
    for i in range(blocks):
        nodes += [
            helper.make_node("Shape", [x], [f"s{i}"]),
            helper.make_node("Tanh", [x], [f"t{i}"]),
            helper.make_node("Reshape", [f"t{i}", f"s{i}"], [f"r{i}"]),
            helper.make_node("MatMul" if i % 20 == 19 else "Mul", [f"r{i}", "w"], [f"m{i}"]),
            helper.make_node("Add", [f"m{i}", "x"], [x := f"y{i}"]),
        ]
    ends = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, ["N", 4, 4])] for n in ("x", x))
    weights = [onnx.numpy_helper.from_array(random(4, 4) / 8, "w")]
    graph = helper.make_graph(nodes, "long", *ends, weights)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=IR_VERSION
    )


def calls_to_build(model):
    """Python's calls are a measure of work that, unlike time, is the same on every run."""
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        nxrt_session(model)
    finally:
        sys.setprofile(None)
    return next(counter)


def test_the_work_of_compiling_grows_linearly():
    small, large = long_model(60), long_model(240)
    for model in (small, large):
        check(model, {"x": random(2, 4, 4)})
    assert calls_to_build(large) < 4.5 * calls_to_build(small)


@pytest.mark.slow
def test_a_graph_of_50000_nodes_compiles_without_recursion():
    check(long_model(10_000), {"x": random(2, 4, 4)})
