"""Reductions, running sums and TopK."""

import numpy as np
import pytest

from tests.parity.sweep import (
    between,
    compare,
    compare_models,
    extremes,
    fixed,
    ints,
    odd_shape,
    odd_tensor,
    odd_values,
    pin_difference,
    plain_values,
    seeded,
    typed,
)
from tests.support import (
    Fixed,
    kernel_names,
    nxrt_session,
    one_node,
    parse,
    recorded_plans,
    variant_counts,
)
from tests.versions import recent_kernels

pytestmark = recent_kernels
NAN, INF = np.nan, np.inf
SUMS = ["ReduceSum", "ReduceProd", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"]
EXTREMES = ["ReduceMax", "ReduceMin"]
LOGARITHMS = ["ReduceLogSum", "ReduceLogSumExp"]
ROWS, COLUMNS = Fixed(ints(-1)), Fixed(ints(0))


def matrices(name, dtype=np.float32, among=(INF, -INF, 0, -0.0), count=40):
    rng = seeded(name)
    return [odd_values(rng, odd_shape(rng, 2), dtype, 0.1, among) for _ in range(count)]


@pytest.mark.parametrize(
    ("op_type", "dtype"), typed(SUMS + EXTREMES + LOGARITHMS, np.float32, np.float64)
)
def test_floats(op_type, dtype):
    among = [INF, -INF, 0] if op_type in (*EXTREMES, "ReduceLogSumExp") else [INF, -INF, 0, NAN]
    compare(op_type, [(x, ROWS) for x in matrices(op_type, dtype, among)], least=40)


@pytest.mark.parametrize(("op_type", "dtype"), typed(SUMS + EXTREMES, np.int32))
def test_integers_saturate(op_type, dtype):
    compare(op_type, [(x, ROWS) for x in matrices(op_type, dtype, extremes(dtype))], least=40)


@pytest.mark.parametrize(
    "op_type", [SUMS[0], *(pytest.param(x, marks=pytest.mark.slow) for x in SUMS[1:])]
)
def test_int64_saturates(op_type):
    # Each has few enough digits for ORT, which reduces in float64.
    x = ints([2**62] * 4, [-(2**62)] * 4, [-(2**63), 0, 0, 0], [-3, 5, 7, -11])
    compare(op_type, [(x, ROWS), (Fixed(x), ROWS), (x[:, :0], ROWS)], least=3)


def test_sizes_that_change_in_a_loop_can_be_multiplied():
    model = parse(
        """g (float[n, 3] x, int64 trips) => (float[?, ?] y) { y = Loop(trips, on) <
            body = b (int64 i, bool c) => (bool d, float[?] total) {
                d = Identity(c)  end = Unsqueeze(i, zero)  head = Slice(x, zero, end)
                shape = Shape(head)  size = ReduceProd(shape)  ones = Expand(one, size)
                total = ReduceSum(ones) }> }""",
        on=True,
        zero=ints(0),
        one=np.float32(1),
    )
    compare_models([(model, {"x": np.ones((4, 3), np.float32), "trips": np.array(4)})])


def test_sizes_that_are_multiplied_share_one_variant():
    model = parse("""g (float[a, b] x) => (float[?] y) {
        shape = Shape(x)  size = ReduceProd(shape)  flat = Reshape(x, size)  y = Neg(flat) }""")
    assert variant_counts(model, [{"x": np.ones((n, 3), np.float32)} for n in (2, 5, 7)]) == [1]


@pytest.mark.parametrize(
    "op_type",
    ["ReduceMean", *(pytest.param(x, marks=pytest.mark.slow) for x in ["ReduceL2", "ReduceMin"])],
)
@pytest.mark.parametrize("node", [{"keepdims": 0}, {"noop_with_empty_axes": 1}], ids=str)
def test_fed_axes_may_be_empty_or_repeat(op_type, node):
    rng = seeded(op_type)
    cases = [(odd_tensor(rng, 2), between(rng, -2, 1, i % 3)) for i in range(30)]
    compare(op_type, [*cases, (np.float32(-2), ints(0))], least=31, **node)


@pytest.mark.parametrize("flag", ["keepdims", "noop_with_empty_axes"])
def test_only_one_sets_a_flag(flag):
    compare("ReduceSum", [(np.ones((2, 3), np.float32),)], **{flag: 2})


@pytest.mark.parametrize("op_type", EXTREMES)
def test_extremes_pass_over_nan_unless_it_comes_first(op_type):
    x = odd_values(seeded(op_type), (5, 37), share=0.4, among=[NAN])
    compare(op_type, [(x, COLUMNS), (np.float32([[1, NAN, 3], [NAN, 1, 3], [NAN] * 3]), ROWS)])


def test_the_extreme_of_a_length_that_changes_in_a_loop():
    model = parse(
        """g (float[n] x, int64 trips) => (float[?, ?] y) { y = Loop(trips, on) <
            body = b (int64 i, bool c) => (bool d, float[?] peak) {
                d = Identity(c)  end = Unsqueeze(i, zero)
                head = Slice(x, zero, end)  peak = ReduceMax(head) }> }""",
        on=True,
        zero=ints(0),
    )
    rows = np.float32([[1, NAN, 3], [NAN, 1, 3]])
    compare_models((model, {"x": x, "trips": np.array(4)}) for x in rows)


def test_attention_is_found_in_a_softmax_that_is_spelled_out():
    model = parse(
        """g (float[n, 8] x) => (float[n, 8] y) {
            turned = Transpose(x)  logits = MatMul(x, turned)  peak = ReduceMax(logits, last)
            shifted = Sub(logits, peak)  powers = Exp(shifted)  total = ReduceSum(powers, last)
            weights = Div(powers, total)  y = MatMul(weights, x) }""",
        last=ints(1),
    )
    with recorded_plans() as plans:
        nxrt_session(model)
    assert kernel_names(plans[0]) == ["attention"]
    compare_models([(model, {"x": plain_values(seeded("x"), (5, 8))})])


@pytest.mark.parametrize(("op_type", "dtype"), typed(["ArgMax", "ArgMin"], np.float32, np.int32))
@pytest.mark.parametrize(("axis", "last"), [(-1, 0), (0, 1)])
def test_positions(op_type, dtype, axis, last):
    among = [NAN, NAN, INF, -INF, 0] if dtype is np.float32 else extremes(dtype)
    x = [*matrices(op_type, dtype, among, 60), np.zeros((0, 0), dtype)]
    compare(op_type, [(each,) for each in x], axis=axis, select_last_index=last, least=40)


@pytest.mark.parametrize("largest", [1, 0])
def test_top_k(largest):
    rng = seeded("TopK")
    cases = [(x, between(rng, 0, 4, 1)) for x in matrices("TopK", among=[0, 1, INF, NAN], count=80)]
    compare("TopK", cases, outputs=2, largest=largest, least=30)


def test_an_unsorted_top_k_is_left_to_ort():
    cases = [(plain_values(seeded("TopK"), 9), ints(k)) for k in (1, 5)]
    node = {"outputs": 2, "sorted": 0, "may_decline": True}
    tally = compare("TopK", [*cases, *fixed(cases, 1)], **node)
    assert (tally.compared, tally.declined) == (1, 3)


def test_an_unsorted_top_k_is_sorted_on_request():
    """Compiled models hold such nodes, so they must still lower."""
    model, feeds = one_node("TopK", np.float32([2, 9, 4]), ints(2), outputs=2, sorted=0)
    assert [x.tolist() for x in nxrt_session(model).run(None, feeds)] == [[9, 4], [1, 2]]


@pytest.mark.parametrize("op_type", ["CumSum", "CumProd"])
@pytest.mark.parametrize("flag", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_running_results(op_type, flag):
    rng, opset = seeded(op_type), 14 if op_type == "CumSum" else 26
    cases = [(x, between(rng, -3, 2, ())) for x in matrices(op_type, among=[INF, NAN, 0])]
    compare(op_type, cases, exclusive=flag, reverse=flag, opset=opset, least=20)


def test_pin_int64_sums_are_exact():
    x = ints(2**53 + 1, 0)
    pin_difference("ReduceSum", (x,), ort_gives=ints(2**53), nxrt_gives=x[:1])


def test_pin_integer_log_sum_exp_counts_every_term():
    x = ints(5, 4, 4, 4, 4, 4, 4)
    pin_difference("ReduceLogSumExp", (x,), ort_gives=ints(5), nxrt_gives=ints(6))


@pytest.mark.parametrize("op_type", ["ReduceMax", "ArgMax"])
def test_nan_hides_no_other_element(op_type):
    """In ORT's vector loops it hides those in its own lane, so ORT is no oracle here."""
    x = np.tile(np.arange(40, dtype=np.float32), (38, 1))
    x[np.arange(38), np.arange(1, 39)] = NAN
    node = {"axis": 1} if op_type == "ArgMax" else {"axes": [1], "opset": 13}
    model, feeds = one_node(op_type, x, **node)
    assert (nxrt_session(model).run(None, feeds)[0] == 39).all()
