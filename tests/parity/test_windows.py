"""Pooling, convolution and their transposes, on inputs of every small size."""

import numpy as np
import pytest

from tests.parity.sweep import (
    EXACT,
    compare,
    ints,
    odd_values,
    pick,
    pin_difference,
    plain_values,
    seeded,
)
from tests.parity.test_resampling import on_x86
from tests.support import Fixed
from tests.versions import since_1_32

slow = pytest.mark.slow
LOWEST = np.finfo(np.float32).min
SAME = "SAME_UPPER", "SAME_LOWER"
SUMS = (2e-5, 2e-5)


def images(rng, rank, dtype=np.float32, channels=2, count=24):
    """From empty to longer than any window here. The first is the longest."""
    shapes = [(1, channels, *[11] * rank), (0, channels, *[3] * rank), (0, channels, *[0] * rank)]
    shapes += [(pick(rng, (1, 2)), channels, *rng.integers(1, 10, rank)) for _ in range(count)]
    return [plain_values(rng, shape, dtype) for shape in shapes]


def geometry(rng, rank, dilates=True):
    sizes = rng.integers(1, 5 if rank < 3 else 3, rank).tolist()
    attributes = {"kernel_shape": sizes, "strides": rng.integers(1, 7, rank).tolist()}
    if rng.random() < 0.5:
        attributes["auto_pad"] = pick(rng, ("VALID", *SAME))
    else:
        attributes["pads"] = [int(rng.integers(size)) for size in sizes * 2]
    if dilates and rng.random() < 0.4:
        attributes["dilations"] = rng.integers(1, 4, rank).tolist()
    return attributes


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2]}),
        ("AveragePool", {"kernel_shape": [7, 7], "strides": [7, 7]}),
        ("AveragePool", {"kernel_shape": [4], "strides": [3], "count_include_pad": 1, "opset": 11}),
        ("AveragePool", {"kernel_shape": [4], "strides": [3], "count_include_pad": 1, "opset": 19}),
        pytest.param("LpPool", {"kernel_shape": [5], "strides": [2], "ceil_mode": 1}, marks=slow),
    ],
)
def test_a_window_may_be_larger_than_the_input(op_type, attributes):
    cases = [(x,) for x in images(seeded(op_type), len(attributes["kernel_shape"]))]
    compare(op_type, cases, least=20, **attributes)


def test_max_pool_pads_without_regard_to_the_dilation():
    cases = [(x,) for x in images(seeded("dilation"), 1)]
    compare("MaxPool", cases, kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER", least=15)


@pytest.mark.parametrize("auto_pad", SAME)
def test_windows_that_skip_elements_start_further_in(auto_pad):
    data = images(seeded(auto_pad), 1)
    window = {"kernel_shape": [1], "strides": [7], "auto_pad": auto_pad, "least": 24}
    compare("AveragePool", [(x,) for x in data], **window)
    weights = Fixed(plain_values(seeded("weights"), (4, 2, 1)))
    compare("Conv", [(x, weights) for x in data], **window)


def test_a_dilated_window_may_miss_the_input():
    cases = [(x,) for x in images(seeded("miss"), 1)]
    window = {"kernel_shape": [2], "dilations": [3], "pads": [1, 1]}
    compare("MaxPool", cases, outputs=2, least=20, **window)


@slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "op_type",
    [
        "MaxPool",
        pytest.param("AveragePool", marks=since_1_32("right divisor for every padding")),
        "LpPool",
    ],
)
def test_pools(op_type, seed):
    rng, rank = seeded(op_type, seed), 1 + seed % 3
    attributes = geometry(rng, rank) | {"ceil_mode": pick(rng, (0, 1))}
    dtype = np.float32
    if op_type == "MaxPool":
        dtype = pick(rng, (np.float32, np.float64, np.int8, np.uint8))
        attributes |= {"outputs": pick(rng, (1, 2)), "storage_order": pick(rng, (0, 1))}
    elif op_type == "AveragePool":
        attributes["count_include_pad"] = pick(rng, (0, 1))
        if attributes.get("auto_pad") in SAME:
            attributes.pop("dilations", None)
    else:
        attributes["p"] = pick(rng, (1, 2, 3))
    compare(op_type, [(x,) for x in images(rng, rank, dtype)], least=3, **attributes)


@slow
@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"])
def test_global_pools(op_type):
    rng = seeded(op_type)
    among = [np.inf, -0.0] if op_type == "GlobalMaxPool" else [np.inf, -np.inf, np.nan]
    cases = [(odd_values(rng, x.shape, share=0.03, among=among),) for x in images(rng, 2)]
    compare(op_type, cases, least=24)


@slow
@pytest.mark.parametrize("seed", range(6))
def test_conv(seed):
    rng, rank = seeded("Conv", seed), 1 + seed % 3
    attributes, group = geometry(rng, rank), pick(rng, (1, 2, 4))
    if attributes.get("auto_pad") in SAME:
        attributes.pop("dilations", None)
    weights = Fixed(plain_values(rng, (4, 4 // group, *attributes["kernel_shape"])))
    cases = [
        (odd_values(rng, x.shape, share=0.01, among=[np.nan, np.inf]), weights)
        for x in images(rng, rank, channels=4)
    ]
    compare("Conv", cases, group=group, tolerance=SUMS, optimize=seed % 2, least=3, **attributes)


@slow
@pytest.mark.parametrize("seed", range(4))
def test_conv_transpose(seed):
    rng, rank = seeded("ConvTranspose", seed), 1 + seed % 2
    attributes = geometry(rng, rank) | {"strides": rng.integers(1, 4, rank).tolist()}
    attributes["output_padding"] = [int(rng.integers(stride)) for stride in attributes["strides"]]
    weights = Fixed(plain_values(rng, (2, 3, *attributes["kernel_shape"])))
    cases = [(x, weights, Fixed(np.float32([1, 2, 3]))) for x in images(rng, rank)]
    compare("ConvTranspose", cases, tolerance=SUMS, least=10, **attributes)


@slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("op_type", ["Conv", "ConvInteger", "ConvTranspose"])
def test_weights_of_free_sizes(op_type, seed):
    rng, rank, group = seeded(op_type, "free", seed), 1 + seed, 2 - seed
    attributes, dtype = geometry(rng, rank), np.uint8 if op_type == "ConvInteger" else np.float32
    del attributes["kernel_shape"]
    if attributes.get("auto_pad") in SAME:
        attributes.pop("dilations", None)
    sides = (4, 5) if op_type == "ConvTranspose" else (8, 4 // group)
    cases = [
        (x, plain_values(rng, (*sides, *rng.integers(1, 5, rank)), dtype))
        for x in images(rng, rank, dtype, channels=4)
    ]
    compare(op_type, cases, group=group, tolerance=SUMS, least=3, **attributes)


def test_a_vast_stride_is_left_to_ort():
    case = np.ones((1, 1, 1), np.float32), Fixed(np.ones((1, 1, 2), np.float32))
    assert compare("ConvTranspose", [case], strides=[2**20], may_decline=True, least=0).declined


@slow
def test_col2im():
    rng, cases = seeded("Col2Im"), []
    for height, width in rng.integers(1, 9, (16, 2)):
        count = ((height + 1) // 2) * width
        cases.append((plain_values(rng, (2, 12, count)), ints(height, width), Fixed(ints(2, 3))))
    compare("Col2Im", cases, strides=[2, 1], pads=[1, 0, 0, 2], least=16)


@slow
@since_1_32("kernel for DeformConv")
def test_deform_conv():
    rng, cases = seeded("DeformConv"), []
    weights, bias = Fixed(plain_values(rng, (3, 2, 3, 2))), Fixed(plain_values(rng, (3,)))
    for height, width in [(7, 5), (2, 3), (1, 4), (0, 3), (3, 1)]:
        counts = int((height - 3) / 2) + 1, width + 1
        offset = odd_values(rng, (1, 12, *counts), among=[np.inf, -np.inf, 1e30, 0, -1])
        cases.append((plain_values(rng, (1, 2, height, width)), weights, offset, bias))
    compare("DeformConv", cases, strides=[2, 1], pads=[0, 1, 0, 1], opset=22, least=5)
    x, _, offset, _ = cases[0]
    fed = x, plain_values(rng, (5, 2, 3, 2)), offset
    compare("DeformConv", [fed], strides=[2, 1], pads=[0, 1, 0, 1], opset=22)


def row(*values):
    return np.array([[values]], np.float32)


@on_x86
def test_difference_max_pool_keeps_nan_and_minus_infinity():
    window = {"kernel_shape": [2], "strides": [2]}
    x = row(1, np.nan, -np.inf, -np.inf)
    pin_difference(
        "MaxPool", [x], ort_gives=row(1, LOWEST), nxrt_gives=row(np.nan, -np.inf), **window
    )


def test_difference_average_pool_pads_for_the_dilation():
    window = {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}
    x = row(1, 2, 4)
    pin_difference("AveragePool", [x], ort_gives=row(2.5, 2), nxrt_gives=row(2, 2.5, 2), **window)


@slow
def test_difference_col2im_on_one_dilated_axis():
    inputs = [np.float32([1, 2, 3, 4]).reshape(1, 4, 1), Fixed(ints(3)), Fixed(ints(2))]
    theirs, ours = np.float32([[[1, 0, 2], [4, 0, 0]]]), np.float32([[[1, 0, 2], [3, 0, 4]]])
    pin_difference("Col2Im", inputs, ort_gives=theirs, nxrt_gives=ours, dilations=[2])


@slow
def test_integer_pools_are_exact():
    rng = seeded("bytes")
    cases = [(odd_values(rng, x.shape, np.int8),) for x in images(rng, 2)]
    compare("MaxPool", cases, kernel_shape=[3, 2], strides=[2, 3], tolerance=EXACT, least=20)
