"""What fuses into how many steps."""

from collections import Counter

import pytest

from tests.support import check, kernel_names, parse, random, recorded_plans


def planned(nodes, outputs="y", **constants):
    """The waves of a graph over `x`, once its results have matched ORT's."""
    declared = ", ".join(f"float[?, ?] {name}" for name in outputs.split())
    model = parse(f"g (float[N, 37] x) => ({declared}) {{ {nodes} }}", axes=[1], **constants)
    with recorded_plans() as plans:
        check(model, {"x": random(5, 37)}, {"x": random(1, 37)})
    [waves] = plans
    return waves


def computations(waves):
    return Counter(node.op_type for wave in waves for launch in wave for node in launch.nodes)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Tanh(x)  b = Mul(a, row)  c = Abs(b)  y = Sqrt(c)",
        "a = Tanh(x)  b = Exp(a)  c = Neg(a)  y = Mul(b, c)",
        "a = Tanh(x)  b = ReduceSum(a, axes)  y = Sigmoid(b)",
        "a = Transpose(x)  b = Tanh(a)  y = Transpose(b)",
    ],
    ids=["chain", "diamond", "around a reduction", "through transposes"],
)
def test_one_step(nodes):
    assert kernel_names(planned(nodes, row=random(37))) == ["loops"]


def test_a_chain_after_a_product_is_its_epilogue():
    nodes = "a = MatMul(x, w)  b = Add(a, x)  c = Sigmoid(b)  y = Mul(b, c)"
    assert kernel_names(planned(nodes, w=random(37, 37))) == ["matmul"]


def test_a_value_that_is_also_an_output_survives_and_is_computed_once():
    waves = planned("a = Tanh(x)  b = Exp(a)  y = Neg(b)", outputs="y a")
    assert len(kernel_names(waves)) == 2
    assert computations(waves) == {"Tanh": 1, "Exp": 1, "Neg": 1}


def test_a_product_that_is_also_an_output_survives():
    waves = planned("a = MatMul(x, w)  y = Tanh(a)", outputs="y a", w=random(37, 20))
    assert kernel_names(waves) == ["matmul", "loops"]


def test_candidates_that_overlap_do_not_both_take_a_node():
    nodes = "a = MatMul(x, w)  b = Tanh(a)  y = ReduceSum(b, axes)  z = Exp(b)"
    waves = planned(nodes, outputs="y z", w=random(37, 20))
    assert computations(waves) == {"MatMul": 1, "Tanh": 1, "ReduceSum": 1, "Exp": 1}
    assert [len(wave) for wave in waves] == [1, 2]


def test_a_costly_value_is_stored_rather_than_repeated_by_a_broadcast():
    model = parse(
        "g (float[300, 1, 40] a, float[300, 1, 1] b, float[200, 40] c) => (float[?, ?, ?] y)"
        "{ slow = Erf(c)  scaled = Mul(slow, b)  y = Add(scaled, a) }"
    )
    feeds = {"a": random(300, 1, 40), "b": random(300, 1, 1), "c": random(200, 40)}
    with recorded_plans() as plans:
        check(model, feeds)
    assert [list(computations([wave])) for wave in plans[0]] == [["Erf"], ["Mul", "Add"]]
