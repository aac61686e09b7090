"""Corners of the indexing ops that random nodes seldom reach, and their old versions."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from nxrt import backend
from tests.support import (
    Fixed,
    assert_close,
    check,
    nxrt_session,
    on_reference,
    one_node,
    parse,
    random,
)


def run(op_type, *inputs, threads=2, **attributes):
    model, feeds = one_node(op_type, *inputs, **attributes)
    return nxrt_session(model, threads).run(None, feeds)


@pytest.mark.parametrize(
    ("op_type", "opset", "controls", "attributes"),
    [
        ("Pad", 7, [], {"pads": [0, 0, 1, 2, 0, 0, 0, -1], "value": 1.5}),
        ("Slice", 9, [], {"starts": [1, -3], "ends": [9, -1], "axes": [2, 3]}),
        ("Squeeze", 11, [], {"axes": [0]}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
        ("Resize", 10, [Fixed(np.float32([1, 1, 0.6, 2.5]))], {}),
        (
            "Resize",
            11,
            [Fixed(np.float32([])), Fixed(np.float32([])), Fixed([1, 2, 3, 4])],
            {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
        ),
        ("Scatter", 9, [np.ones((1, 1, 5, 6), int), random(1, 1, 5, 6)], {"axis": 1}),
        ("GridSample", 16, [random(1, 3, 3, 2)], {"mode": "bicubic"}),
        ("RoiAlign", 10, [np.float32([[1, 1, 1.2, 4]]), np.array([0])], {"output_width": 2}),
    ],
)
def test_old_versions(op_type, opset, controls, attributes):
    check(*one_node(op_type, random(1, 2, 5, 6), *controls, opset=opset, **attributes))


@pytest.mark.parametrize("width", [1, 70])
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_duplicate_indices_apply_in_order_on_any_number_of_threads(reduction, width):
    rows = np.random.default_rng(0).integers(0, 50, 20_000)
    x, updates = random(50, width), random(len(rows), width)
    expected = x.copy()
    for row, update in zip(rows, updates, strict=True):
        expected[row] = update + expected[row] * (reduction == "add")
    for threads in (1, 4):
        actual = run("ScatterND", x, rows[:, None], updates, threads=threads, reduction=reduction)
        assert_close(actual, [expected], tolerance=0)


def test_scatter_elements_with_expanded_indices():
    text = """g (float[B, 9, 40] x, int64[B, E, 1] targets, float[B, E, 40] updates)
        => (float[B, 9, 40] y) {
        shape = Shape(updates)
        indices = Expand(targets, shape)
        y = ScatterElements<axis = 1, reduction = "max">(x, indices, updates)
    }"""
    targets = random(3, 300, 1, dtype=np.uint8).astype(np.int64) - 1
    check(parse(text), {"x": random(3, 9, 40), "targets": targets, "updates": random(3, 300, 40)})


def test_scatter_leaves_an_input_that_others_read():
    text = """g (float[4, 3] x, int64[1, 1] row, float[1, 3] update) => (float[4, 3] y) {
        doubled = Add(x, x)
        changed = ScatterND(doubled, row, update)
        y = Sub(changed, doubled)
    }"""
    check(parse(text), {"x": random(4, 3), "row": np.array([[-2]]), "update": random(1, 3)})


def test_large_integers_stay_exact():
    big = 2**62 + 1
    assert_close(run("Range", *np.array([big, big + 5, 2])), [big + np.arange(0, 5, 2)])
    x, y = np.array([[big, -big]]), np.array([[big + 2, -big]])
    assert_close(run("ScatterND", x, np.array([[0, 0]]), np.array([2]), reduction="add"), [y])
    assert_close(run("Resize", x, None, None, Fixed([1, 4])), [x.repeat(2, 1)])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_interpolated_integers_round_and_saturate(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.min, limits.max, limits.max, 7, 0], dtype)
    check(*one_node("Resize", x, None, None, Fixed([24]), mode="cubic"), oracle=on_reference)


def test_max_pool_picks_the_first_of_equals_and_never_the_padding():
    x = np.float32([[[-np.inf, -np.inf, 3, 3, np.nan, 1]]])
    y, places = run("MaxPool", x, outputs=2, kernel_shape=[2], pads=[1, 0])
    assert_close(
        [y, places],
        [np.float32([[[-np.inf, -np.inf, 3, 3, np.nan, np.nan]]]), [[[0, 0, 2, 2, 4, 4]]]],
    )


@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((2, 24, 31), (24, 16, 20), {"strides": [10], "pads": [5, 5]}),
        ((2, 22, 31), (22, 1, 20), {"strides": [5]}),
        ((1, 40, 5, 6), (40, 3, 4, 3), {"strides": [2, 2], "pads": [1, 0, 2, 1], "group": 2}),
        (
            (1, 20, 31),
            (20, 1, 3),
            {"strides": [2], "pads": [1, 1], "output_padding": [1], "group": 20},
        ),
        ((1, 3, 4, 5), (3, 16, 1, 2), {"strides": [3, 4], "dilations": [1, 2]}),
        ((1, 3, 9), (3, 4, 3), {"strides": [2], "pads": [7, 6]}),
        ((1, 3, 4, 5), (3, 4, 3, 3), {"strides": [2, 2], "output_shape": [6, 12]}),
        ((1, 3, 4), (3, 4, 3), {"strides": [2], "output_shape": [6], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_conv_transpose(x, weights, attributes):
    bias = Fixed(random(weights[1] * attributes.get("group", 1)))
    check(
        *one_node(
            "ConvTranspose", random(*x), Fixed(random(*weights)), bias, symbolic=True, **attributes
        )
    )


def test_conv_transpose_multiplies_no_inserted_zero():
    """Zero times infinity would show as NaN."""
    x, weights = np.ones((1, 1, 4), np.float32), np.float32([[[1, 2, 3]] * 2])
    x[0, 0, 1] = np.inf
    [y] = run("ConvTranspose", x, Fixed(weights), strides=[2])
    assert_close([y[0, 0]], [np.float32([1, 2, np.inf, np.inf, np.inf, 2, 4, 2, 3])])


def test_resize_and_pool_between_convolutions():
    """Convolutions hand over channels-last tensors."""
    text = """g (float[N, 8, H, W] x) => (float[N, 16, P, Q] y) {
        a = Conv(x, first)
        b = Resize<mode = "linear">(a, "", scales)
        c = Pad<mode = "reflect">(b, pads)
        d = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(c)
        e = Resize(d, "", scales)
        y = ConvTranspose<strides = [2, 2]>(e, second)
    }"""
    weights = {"first": random(16, 8, 1, 1), "second": random(16, 16, 2, 2)}
    model = parse(text, scales=np.float32([1, 1, 2, 2]), pads=[0, 0, 1, 1] * 2, **weights)
    check(model, {"x": random(1, 8, 5, 3)}, {"x": random(2, 8, 2, 9)})


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2fnuz", "bfloat16"])
def test_narrow_floats_keep_their_bits(name):
    x = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).reshape(8, -1)
    value = numpy_helper.from_array(x[3, :1])
    for expected, (model, feeds) in (
        (x.T, one_node("Transpose", x)),
        (np.pad(x, 1), one_node("Pad", x, Fixed([1] * 4))),
        (np.pad(x, 2, "wrap"), one_node("Pad", Fixed(x), np.array([2] * 4), mode="wrap")),
        (np.full((2, 3), x[3, 0]), one_node("ConstantOfShape", np.array([2, 3]), value=value)),
    ):
        [y] = backend.prepare(model).run(feeds)
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_padded_pooling_with_the_channels_first(op_type, dtype):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 0, 2], "dilations": [1, 2]}
    model, _ = one_node(op_type, random(1, 1, 3, 3, dtype=dtype), symbolic=True, **window)
    shapes = (1, 1, 2, 2), (2, 3, 21, 40), (0, 2, 4, 4)
    check(model, *({"x0": random(*shape, dtype=dtype)} for shape in shapes))
