"""Thin convolutions, alone and in a chain with the depthwise convolution that follows."""

import numpy as np
import pytest
from onnx import numpy_helper

import nxrt
from tests.support import check, kernel_names, nxrt_session, parse, random, recorded_plans

slow = pytest.mark.slow


def block(shape, channels, wide, window=(3, 3), stem=1, outputs="y", extra="", **attributes):
    """A MobileNet's block: expand, depthwise and project."""
    batch, height, width = shape
    listed = "".join(f", {name} = {value}" for name, value in attributes.items())
    text = f"""g (float[{batch}, {channels}, {height}, {width}] x) => ({outputs}) {{
        expanded = Conv<strides = {[min(stem, 2)] * 2}, pads = {[stem // 2] * 4}>(x, up, bias)
        image = Relu(expanded)
        summed = Conv<group = {wide}{listed}>(image, taps, bias)
        clipped = Relu(summed)
        y = Conv(clipped, down)
        {extra}
    }}"""
    up, down = random(wide, channels, stem, stem), random(8, wide, 1, 1)
    return parse(text, up=up, bias=random(wide), taps=random(wide, 1, *window), down=down)


def kernels(model, *shapes, **options):
    with recorded_plans() as plans:
        check(model, *({"x": random(*shape)} for shape in shapes), **options)
    return kernel_names(plans[0])


SAME = {"pads": [1, 1, 1, 1]}
CHAINS = [
    ((2, 9, 14), 8, 48, SAME),
    ((1, 30, 17), 8, 112, {"pads": [0, 0, 1, 1], "strides": [2, 2]}),
    pytest.param((1, 21, 40), 3, 16, {"stem": 3, **SAME}, marks=slow),
    pytest.param((3, 8, 9), 6, 19, {"window": (5, 5), "pads": [2, 2, 2, 2]}, marks=slow),
    pytest.param((1, 9, 20), 8, 48, {"pads": [6, 9, 4, 30], "dilations": [6, 2]}, marks=slow),
    pytest.param((1, 3, 400), 8, 48, {"strides": [3, 1], "pads": [0, 1, 0, 1]}, marks=slow),
    pytest.param((1, 14, 200), 8, 48, {"window": (13, 9), "pads": [6, 4, 6, 4]}, marks=slow),
    pytest.param((1, 5, 7), 1024, 48, SAME, marks=slow),
]


@pytest.mark.parametrize(("shape", "channels", "wide", "attributes"), CHAINS)
def test_a_product_and_its_depthwise_convolution_are_one_launch(shape, channels, wide, attributes):
    model = block(shape, channels, wide, **attributes)
    assert "depthwise" in kernels(model, (shape[0], channels, *shape[1:]))


@slow
@pytest.mark.parametrize(
    ("shape", "channels", "wide", "attributes"),
    [
        ((1, 9, 14), 8, 15, SAME),
        ((1, 9, 6), 8, 48, SAME),
        ((1, 4, 7), 8, 48, SAME),
        ((1, 5, 7), 1025, 48, SAME),
        ((1, 9, 20), 8, 48, {"window": (3, 10)}),
        ((1, 16, 20), 8, 48, {"dilations": [7, 1]}),
        ((1, 16, 20), 8, 48, {"strides": [4, 1]}),
    ],
)
def test_beyond_its_limits_there_is_no_chain(shape, channels, wide, attributes):
    model = block(shape, channels, wide, **attributes)
    assert "depthwise" not in kernels(model, (shape[0], channels, *shape[1:]))


@pytest.mark.parametrize("reader", ["z = Identity(image)", "z = GlobalMaxPool(image)"])
def test_an_image_with_another_reader_stays_in_memory(reader):
    model = block((2, 9, 14), 8, 48, outputs="y, z", extra=reader, **SAME)
    assert "depthwise" not in kernels(model, (2, 8, 9, 14))


@pytest.mark.parametrize(
    ("wide", "window", "uses_ring"),
    [
        (19, (5, 5), True),
        pytest.param(19, (4, 6), False, marks=slow),
        pytest.param(256, (3, 3), True, marks=slow),
    ],
)
def test_an_image_in_memory_is_copied_into_the_ring_where_that_pays(wide, window, uses_ring):
    other = {"outputs": "y, z", "extra": "z = GlobalMaxPool(image)"}
    model = block("NHW", 8, wide, window, pads=[2, 1, 3, 4], **other)
    names = kernels(model, (2, 8, 9, 14), (1, 8, 1, 1), (1, 8, 2, 200), (0, 8, 5, 5))
    assert ("depthwise" in names) == uses_ring


def test_an_infinite_tap_never_meets_the_padding():
    model, taps = block((2, 9, 14), 8, 48, **SAME), random(48, 1, 3, 3)
    taps[0, 0, 0, 0] = np.inf
    model.graph.initializer[2].CopyFrom(numpy_helper.from_array(taps, "taps"))
    [y] = nxrt_session(model).run(None, {"x": random(2, 8, 9, 14)})
    assert np.isfinite(y[:, :, 0]).all()
    assert not np.isfinite(y[:, :, 1:, 1:]).any()


def test_a_chain_gives_the_same_bits_on_any_number_of_threads():
    model, feeds = block((1, 30, 14), 8, 48, **SAME), {"x": random(1, 8, 30, 14)}
    feeds["x"][0, 0, 15, 3] = np.nan
    one, many = (check(model, feeds, threads=n).run(None, feeds)[0] for n in (1, 7))
    np.testing.assert_array_equal(one, many)


def test_the_profile_counts_both_layers_of_a_chain():
    model = block((2, 9, 14), 8, 48, **SAME)
    [step] = [x for x in nxrt.profile(model, runs=1).steps if x.name.startswith("depthwise")]
    assert set(step.nodes) == {"conv0", "relu1", "conv2", "relu3"}
    assert step.flops == 2 * 9 * 14 * 48 * (2 * 8 + 2 * 9 + 4)


def residual_layer(channels, filters, sizes="n, h, w"):
    text = f"""g (float[{sizes}, {channels}] x, float[{sizes}, {filters}] skip) => (y) {{
        image = Transpose<perm = [0, 3, 1, 2]>(x)
        product = Conv(image, weights, bias)
        last = Transpose<perm = [0, 2, 3, 1]>(product)
        y = Add(last, skip)
    }}"""
    return parse(text, weights=random(filters, channels, 1, 1), bias=random(filters))


@pytest.mark.parametrize(
    ("channels", "filters", "is_thin"),
    [
        (8, 24, True),
        pytest.param(63, 70, True, marks=slow),
        pytest.param(64, 64, False, marks=slow),
        pytest.param(1024, 40, True, marks=slow),
        pytest.param(1025, 40, False, marks=slow),
    ],
)
def test_a_thin_product_of_any_number_of_rows(channels, filters, is_thin):
    shapes = [(0, 2, 2), *((1, 1, n) for n in range(1, 27)), (2, 37, 43)]
    feeds = [{"x": random(*s, channels), "skip": random(*s, filters, seed=1)} for s in shapes]
    with recorded_plans() as plans:
        check(residual_layer(channels, filters), *feeds)
    assert kernel_names(plans[0]) == ["thin" if is_thin else "matmul"]


@pytest.mark.parametrize(("divisor", "divides"), [(6, False), (5, True)])
def test_a_hard_swish_takes_no_division(divisor, divides):
    text = """g (float[n] x) => (y) {
        shifted = Add(x, three)
        gate = Clip(shifted, zero, six)
        gated = Mul(x, gate)
        swish = Div(gated, divisor)
        y = Mul(scale, swish)
    }"""
    numbers = {"three": 3, "zero": 0, "six": 6, "divisor": divisor, "scale": -1.7}
    model = parse(text, **{name: np.float32(n) for name, n in numbers.items()})
    x = np.append(4 * random(99), np.float32([np.inf, -np.inf, np.nan]))
    with recorded_plans() as plans:
        check(model, {"x": x})
    [[[launch]]] = plans
    source = launch.closure.kernel.source
    assert ("divide" in source, source.count("multiply")) == (divides, 2)
