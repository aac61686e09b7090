"""Convolutions with pixels in the lanes, and taps that never leave the padding."""

import numpy as np
import pytest

from nxrt import target
from nxrt.dtypes import DType
from tests.support import (
    Fixed,
    check,
    kernel_names,
    on_reference,
    one_node,
    parse,
    random,
    recorded_plans,
)

slow = pytest.mark.slow
ROW = 2 * target.host().lanes(DType.float32)


def launches(model, *feeds, **options):
    with recorded_plans() as plans:
        check(model, *feeds, **options)
    return [launch for wave in plans[0] for launch in wave]


def is_planar(model, *feeds, **options):
    return set(kernel_names([launches(model, *feeds, **options)])) == {"loops"}


def convolution(image, weights, **attributes):
    return one_node(
        "Conv", random(*image), Fixed(random(*weights)), Fixed(random(weights[0])), **attributes
    )


@pytest.mark.parametrize(
    ("image", "weights", "attributes", "planar"),
    [
        ((2, 12, 5, 37), (12, 4, 3, 3), {"group": 3, "pads": [1, 1, 1, 1]}, True),
        ((1, 3, 70), (1, 3, 9), {"pads": [8, 0], "dilations": [2]}, True),
        pytest.param((1, 97, 3, ROW), (7, 97, 1, 1), {}, True, marks=slow),
        pytest.param((1, 97, 3, ROW), (8, 97, 1, 1), {}, False, marks=slow),
        pytest.param((1, 96, 3, ROW), (8, 96, 1, 1), {}, True, marks=slow),
        pytest.param((2, 3, 40, 9), (9, 3, 1, 1), {"strides": [2, 5], "pads": [0, 1] * 2}, True),
        pytest.param((1, 1, 40), (1, 1, 1), {}, True, marks=slow),
        pytest.param((1, 7, 70), (9, 7, 15), {"dilations": [2]}, True, marks=slow),
        pytest.param((1, 8, 70), (9, 8, 15), {"dilations": [2]}, False, marks=slow),
        pytest.param((1, 2, 3, ROW + 2), (3, 2, 3, 3), {}, True, marks=slow),
        pytest.param((1, 2, 3, ROW + 1), (3, 2, 3, 3), {}, False, marks=slow),
        pytest.param((1, 2, 9, 150), (5, 2, 3, 4), {"strides": [2, 4]}, True, marks=slow),
        pytest.param((1, 2, 9, 150), (5, 2, 3, 5), {"strides": [2, 2]}, False, marks=slow),
        pytest.param((2, 4, 3, 4, 35), (6, 2, 2, 3, 2), {"group": 2}, True, marks=slow),
        pytest.param((1, 700, 3, 40), (2, 700, 3, 3), {}, True, marks=slow),
    ],
)
def test_which_convolutions_are_planar(image, weights, attributes, planar):
    assert is_planar(*convolution(image, weights, **attributes)) == planar


def test_free_sizes_and_weights_that_are_fed():
    text = """g (float[n, 4, h, w] x, float[6, 2, 3, 3] weights) => (y) {
        y = Conv<group = 2, pads = [1, 1, 1, 1]>(x, weights) }"""
    shapes = [(0, 4, 3, 3), *((2, 4, 3, n) for n in (1, 7, 8, 9, 17, 33, 1100))]
    feeds = [{"x": random(*shape), "weights": random(6, 2, 3, 3)} for shape in shapes]
    feeds[-1]["x"][1, 0, 1, 5] = np.nan
    assert is_planar(parse(text), *feeds)


@slow
def test_between_products_only_few_filters_are_planar():
    text = """g (float[1, 3, 6, 40] x) => (y) {
        [stem] a = Conv(x, first)
        [grouped] b = Conv<group = 4, pads = [1, 1, 1, 1]>(a, second)
        c = Relu(b)
        [mixing] d = Conv(c, third)
        [head] y = Conv(d, last) }"""
    weights = {"first": (16, 3, 1, 1), "second": (16, 4, 3, 3), "third": (16, 16, 1, 1)}
    model = parse(text, last=random(2, 16, 1, 1), **{k: random(*v) for k, v in weights.items()})
    found = launches(model, {"x": random(1, 3, 6, 40)})
    products = {x.nodes[0].name for x in found if x.closure.kernel.name != "loops"}
    assert products == {"stem", "mixing", "head"}


def unstrided_transposed(pads):
    inputs = random(2, 4, 5, 40), Fixed(random(4, 2, 2, 3))
    return one_node("ConvTranspose", *inputs, group=2, pads=pads, dilations=[1, 2])


def test_an_unstrided_transposed_convolution_copies_its_image_only_to_pad_it():
    found = launches(*unstrided_transposed([0, 4, 1, 0]))
    assert len({x.buffer for launch in found for x in launch.addresses if x.writes}) == 2


@slow
@pytest.mark.parametrize("pads", [[2, 0, 0, 0], [0, 0, 0, 5]])
def test_an_unstrided_transposed_convolution_may_crop_its_image(pads):
    check(*unstrided_transposed(pads))


def depth_of(model, feeds):
    [step] = [x.step for x in launches(model, feeds) if hasattr(x.step, "depth")]
    return np.prod([axis.size for axis in step.depth])


@pytest.mark.parametrize(
    ("size", "dilation", "pads", "stride", "taps"),
    [
        (5, 5, [5, 5], 1, 1),
        (6, 5, [5, 5], 1, 3),
        (4, 5, [10, 0], 1, 1),
        (4, 4, [2, 7], 2, 2),
        (1, 1, [1, 1], 1, 1),
    ],
)
def test_taps_in_the_padding_are_dropped(size, dilation, pads, stride, taps):
    attributes = {"dilations": [dilation], "pads": pads, "strides": [stride]}
    assert depth_of(*convolution((2, 8, size), (8, 8, 3), **attributes)) == 8 * taps


def test_an_infinite_weight_in_the_padding_still_gives_nan():
    weights = random(8, 8, 3)
    weights[2, 1, 0] = np.inf
    model, feeds = one_node("Conv", random(2, 8, 5), Fixed(weights), dilations=[5], pads=[5, 5])
    [y] = check(model, feeds, oracle=on_reference).run(None, feeds)
    assert np.isnan(y[:, 2]).all()
