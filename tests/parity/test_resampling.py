"""Resize, Upsample, GridSample and Pad."""

import platform

import numpy as np
import pytest

from tests.parity.sweep import (
    compare,
    compare_models,
    ints,
    odd_values,
    pick,
    pin_difference,
    plain_values,
    seeded,
)
from tests.support import Fixed, one_node, parse
from tests.versions import reads_outer_values, since_1_32

slow = pytest.mark.slow
CROP = "tf_crop_and_resize"
TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_half_pixel_for_nn"),
)
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
LAYOUTS = {"nchw": (2, 3), "nhwc": (1, 2), "volume": (2, 3, 4)}
FILTERED = (2e-5, 2e-5)
on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"),
    reason="ORT's kernels for other CPUs round and order their work in other ways",
)


def pixels(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return plain_values(rng, shape, dtype)
    x = rng.integers(max(np.iinfo(dtype).min, -999), min(np.iinfo(dtype).max, 999), shape)
    # Truncation is at its most fragile where all the neighbours are equal.
    return np.where(rng.random(shape) < 0.5, 101, x).astype(dtype)


def resize(x, roi=None, scales=None, sizes=None, **attributes):
    """The image has symbolic sizes, but ONNX wants to know the lengths of the other inputs."""
    model, feeds = one_node("Resize", x, roi, scales, sizes, **attributes)
    for size in model.graph.input[0].type.tensor_type.shape.dim:
        size.ClearField("dim_value")
    return model, feeds


def by_sizes(rng, dtype, layout="nchw", count=20, roi=None, **attributes):
    """Runs that grow, shrink and keep each axis. They share a model."""
    axes = LAYOUTS[layout]
    for _ in range(count):
        shape = np.array([2, 3, 3, 3, 3][: len(axes) + 2])
        shape[[*axes]] = rng.integers(1, 40 if len(axes) < 3 else 9, len(axes))
        sizes = [pick(rng, (n, 1, *rng.integers(1, 2 * n + 2, 4))) for n in shape[[*axes]]]
        if layout == "nhwc":
            sizes[0] += sizes[0] == shape[1]
        yield resize(pixels(rng, shape, dtype), roi, None, ints(*sizes), axes=axes, **attributes)


@on_x86
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (np.uint8, "nchw"),
        (np.uint8, "nhwc"),
        pytest.param(np.int8, "nhwc", marks=slow),
        pytest.param(np.int32, "nchw", marks=slow),
        pytest.param(np.int32, "nhwc", marks=slow),
        pytest.param(np.int8, "volume", marks=slow),
    ],
)
def test_linear_resize_truncates_integers(dtype, layout):
    compare_models(by_sizes(seeded(layout), dtype, layout, mode="linear"), least=20)


@on_x86
@pytest.mark.parametrize(
    ("dtype", "layout", "attributes"),
    [
        (np.uint8, "nhwc", {"mode": "linear"}),
        pytest.param(np.uint8, "nchw", {"mode": "cubic", "exclude_outside": 1}, marks=slow),
        pytest.param(np.int32, "nchw", {"mode": "linear"}, marks=slow),
    ],
)
def test_antialiasing_rounds_integers_after_each_axis(dtype, layout, attributes):
    runs = by_sizes(seeded(layout), dtype, layout, antialias=1, **attributes)
    compare_models(runs, least=20)


@pytest.mark.parametrize("mode", ["linear", pytest.param("nearest", marks=slow)])
def test_an_unchanged_shape_is_a_copy(mode):
    rng, scales = seeded(mode), Fixed(np.float32([1, 1, 1.1, 1.1]))
    shapes = (4, 4), (12, 12), (9, 10), (1, 1), (0, 3)
    runs = [resize(plain_values(rng, (1, 2, *s)), None, scales, mode=mode) for s in shapes]
    compare_models(runs, least=5)


@slow
@pytest.mark.parametrize(
    "transform", [*TRANSFORMS, pytest.param(CROP, marks=since_1_32("exact crop in every mode"))]
)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode, transform):
    rng = seeded(mode, transform)
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        attributes["nearest_mode"] = pick(rng, ROUNDINGS)
    else:
        attributes["antialias"] = pick(rng, (0, 1))
        attributes["exclude_outside"] = pick(rng, (0, attributes["antialias"]))
    if transform == CROP:
        roi = None if mode == "cubic" else Fixed(np.float32([-0.13, 0.21, 0.83, 1.17]))
        attributes |= {"roi": roi, "extrapolation_value": 7.5}
    else:
        policies = "stretch", "stretch", "not_larger", "not_smaller"
        attributes["keep_aspect_ratio_policy"] = pick(rng, policies)
    compare_models(by_sizes(rng, np.float32, **attributes), tolerance=FILTERED, least=20)


@slow
@on_x86
@since_1_32("region for the axes that are not named")
def test_a_crop_of_bytes_with_a_region_for_every_axis():
    x, roi = pixels(seeded("crop"), (2, 5), np.uint8), np.float32([0, -0.4, 1, 0.9])
    crop = {"coordinate_transformation_mode": CROP, "extrapolation_value": -1.5, "axes": [1]}
    compare_models([resize(x, roi, None, ints(7), **crop)])


def test_a_tiny_scale_empties_its_axis():
    x = plain_values(seeded("tiny"), (3, 4))
    compare_models([resize(x, None, np.float32([1e-30, 2]), mode="linear", antialias=1)])


@slow
@pytest.mark.parametrize("antialias", [0, 1])
def test_nan_and_infinity_spread_no_further_than_in_ort(antialias):
    rng, sizes = seeded("spread"), Fixed(ints(1, 1, 5, 7))
    among = [np.nan] if antialias else [np.nan, np.inf, -np.inf]
    shapes = [(13, 16), (8, 9), (3, 4), (1, 1)] * 5
    data = (odd_values(rng, (1, 1, *shape), share=0.05, among=among) for shape in shapes)
    runs = [resize(x, sizes=sizes, mode="linear", antialias=antialias) for x in data]
    compare_models(runs, tolerance=FILTERED, least=20)


@slow
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(mode):
    rng, scales = seeded("Upsample"), Fixed(np.float32([1, 1, 1.25, 1.2]))
    cases = [(plain_values(rng, (1, 2, *rng.integers(0, 9, 2))), scales) for _ in range(20)]
    compare("Upsample", cases, mode=mode, opset=9, least=20)


@since_1_32("rule for coordinates that are not finite")
@pytest.mark.parametrize(
    ("mode", "padding_mode", "align_corners"),
    [
        ("linear", "zeros", 0),
        pytest.param("linear", "border", 1, marks=slow),
        pytest.param("nearest", "reflection", 0, marks=slow),
        pytest.param("nearest", "zeros", 1, marks=slow),
        pytest.param("cubic", "border", 0, marks=slow),
        pytest.param("cubic", "reflection", 1, marks=slow),
    ],
)
def test_grid_sample(mode, padding_mode, align_corners):
    rng, cases = seeded(mode, padding_mode), []
    among = [np.nan, np.inf, -np.inf, 1e30, -1, 1, 0, 0.5, -0.25, 7.25]
    for _ in range(20):
        batch = pick(rng, (0, 1, 1, 2))
        x = plain_values(rng, (batch, pick(rng, (1, 3)), *rng.integers(1, 6, 2)))
        cases.append((x, odd_values(rng, (batch, *rng.integers(0, 6, 2), 2), among=among)))
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    compare("GridSample", cases, tolerance=FILTERED, least=20, **attributes)


@pytest.mark.parametrize(
    "mode",
    [
        "edge",
        pytest.param("constant", marks=slow),
        pytest.param("reflect", marks=[slow, since_1_32("check on pads longer than the axis")]),
        pytest.param("wrap", marks=[slow, since_1_32("right result for every wrapped pad")]),
    ],
)
def test_pad(mode):
    rng = seeded(mode)
    cases = [(plain_values(rng, (3, 0)), ints(-4, 0, 7, 0))]
    for _ in range(80):
        pads = ints(*(pick(rng, (0, 0, 1, 2, 7, -1, -2)) for _ in range(4)))
        cases.append((plain_values(rng, rng.integers(0, 7, 2)), pads))
    compare("Pad", cases, mode=mode, least=12)


def test_pad_takes_the_later_pads_of_a_repeated_axis():
    x = plain_values(seeded("twice"), (2, 3))
    compare("Pad", [(x, Fixed(ints(3, 1, 7, 2)), None, ints(-1, 1))], symbolic=False)


@slow
def test_center_crop_pad():
    rng = seeded("CenterCropPad")
    cases = [(plain_values(rng, rng.integers(0, 7, 2)), Fixed(ints(3, 4))) for _ in range(20)]
    compare("CenterCropPad", cases, least=20)


@slow
@reads_outer_values
def test_sizes_that_change_with_the_iteration():
    """No variant can be chosen for these, so one program must serve every size."""
    text = """g (float[1,1,9] x, int64 trips) => (float[n] y) {
        y = Loop(trips, "") <body = b (int64 i, bool go) => (bool again, float total) {
            again = Identity(go)
            at = Unsqueeze(i, zero)
            end = Add(at, two)
            part = Slice(x, zero, end, two)
            pooled = AveragePool<kernel_shape = [3], strides = [2]>(part)
            resized = Resize<mode = "linear", axes = [2]>(part, "", "", sizes)
            a = ReduceSum<keepdims = 0>(pooled)
            b = ReduceSumSquare<keepdims = 0>(resized)
            total = Add(a, b)
        }>
    }"""
    model = parse(text, zero=ints(0), two=ints(2), sizes=ints(4))
    feeds = {"x": plain_values(seeded("loop"), (1, 1, 9)), "trips": np.array(7)}
    compare_models([(model, feeds)])


def pin_resize(inputs, theirs, ours, **attributes):
    dtype = inputs[0].dtype
    sides = {"ort_gives": np.array(theirs, dtype), "nxrt_gives": np.array(ours, dtype)}
    pin_difference("Resize", inputs, symbolic=False, **sides, **attributes)


@slow
def test_difference_antialiasing_keeps_negative_bytes():
    inputs = [np.int8([[-8, -8, 8, 8]]), None, None, Fixed(ints(1, 2))]
    pin_resize(inputs, [[0, 6]], [[-6, 6]], mode="linear", antialias=1)


@slow
def test_difference_a_policy_heeds_negative_axes():
    inputs = [np.float32([[1, 2]]), None, None, Fixed(ints(4))]
    attributes = {"axes": [-1], "keep_aspect_ratio_policy": "not_larger"}
    pin_resize(inputs, [[1, 2]], [[1, 1, 2, 2]], **attributes)


@slow
def test_difference_nan_stays_in_its_row_of_an_axis_that_is_not_resized():
    inputs = [np.float32([[1], [np.nan]]), None, None, Fixed(ints(2, 2))]
    pin_resize(inputs, [[np.nan] * 2] * 2, [[1, 1], [np.nan] * 2], mode="linear")


@slow
def test_difference_antialiasing_extrapolates_with_the_channels_last():
    x, roi = np.ones((1, 2, 2, 2), np.float32), Fixed(np.float32([0, 0, 0, 0, 1, 1, 2, 1]))
    inputs = [x, roi, None, Fixed(ints(1, 1, 3, 2))]
    attributes = {"mode": "linear", "antialias": 1, "coordinate_transformation_mode": CROP}
    pin_resize(inputs, [[[[1, 1], [0, 1], [0, 0]]]], [[[[1, 1], [1, 1], [0, 0]]]], **attributes)


@slow
def test_difference_a_vast_coordinate_reads_the_border():
    inputs = [np.float32([[[[1, 2]]]]), np.float32([[[[1e9, 0]]]])]
    sides = {"ort_gives": np.float32([[[[0]]]]), "nxrt_gives": np.float32([[[[2]]]])}
    pin_difference("GridSample", inputs, padding_mode="border", **sides)
