"""One session serves every size and every value of a control tensor, without a new variant."""

import numpy as np
import pytest

from tests.support import (
    Fixed,
    check,
    on_ort,
    on_reference,
    one_node,
    parse,
    random,
    recorded_plans,
)
from tests.versions import HAS_RECENT_SCHEMAS

IMAGES = [(1, 3, 7, 9), (2, 3, 20, 37), (0, 3, 5, 5), (1, 3, 4, 4)]


def floats(*values):
    return Fixed(np.array(values, np.float32))


def check_one_variant(model, *feed_sets, **options):
    with recorded_plans() as plans:
        check(model, *feed_sets, **options)
    assert len(plans) == 1


@pytest.mark.parametrize(
    ("op_type", "controls", "attributes"),
    [
        ("Tile", [Fixed([1, 2, 1, 3])], {}),
        ("Trilu", [], {"upper": 0}),
        ("Pad", [Fixed([0, 0, 1, -2, 0, 1, 2, 3])], {}),
        ("Pad", [Fixed([0, 0, 1, 2, 0, 0, 3, 1])], {"mode": "reflect"}),
        ("Resize", [None, floats(1, 1, 2, 3)], {}),
        ("Resize", [None, floats(1, 1, 0.5, 1.5)], {"mode": "linear"}),
        ("MaxPool", [], {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": 1}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ("ConvTranspose", [Fixed(random(3, 9, 3, 4))], {"strides": [2, 2], "pads": [1, 1, 0, 1]}),
    ],
)
def test_any_image_size(op_type, controls, attributes):
    model, _ = one_node(op_type, random(*IMAGES[0]), *controls, symbolic=True, **attributes)
    check_one_variant(model, *({"x0": random(*shape)} for shape in IMAGES))


@pytest.mark.parametrize(
    ("op_type", "values"),
    [
        ("Pad", [[1, 2, 3, 4], [0, 0, 0, 0], [-1, 20, 2, -3], [-5, 0, 0, 1], [-4, 0, 3, 0]]),
        ("Tile", [[2, 3], [1, 1], [0, 2]]),
        ("CenterCropPad", [[2, 12], [8, 3], [5, 6]]),
    ],
)
def test_any_control_value(op_type, values):
    model, feeds = one_node(op_type, random(5, 6), np.array(values[0]))
    check_one_variant(
        model, *(feeds | {"x1": np.array(value)} for value in values), oracle=on_reference
    )


@pytest.mark.parametrize(("kind", "code"), [("int64", 7), ("float", 1)])
def test_range_up_to_a_size(kind, code):
    text = f"""g (float[N] x) => ({kind}[M] y) {{
        size = Size(x)
        limit = Cast<to = {code}>(size)
        y = Range(start, limit, delta)
    }}"""
    start, delta = np.array([1, 2], np.int64 if code == 7 else np.float32)
    check_one_variant(
        parse(text, start=start, delta=delta), *({"x": random(n)} for n in (9, 0, 40))
    )


@pytest.mark.parametrize(
    ("arithmetic", "number"), [("Mul", 0.75), ("Div", 3), ("Div", 2), ("Add", 0.5)]
)
@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
def test_float_arithmetic_on_sizes(arithmetic, number, rounding):
    text = f"""g (float[N] x) => (float[M] y) {{
        shape = Shape(x)
        real = Cast<to = 1>(shape)
        scaled = {arithmetic}(real, number)
        rounded = {rounding}(scaled)
        size = Cast<to = 7>(rounded)
        y = ConstantOfShape(size)
    }}"""
    model = parse(text, number=np.float32(number))
    check_one_variant(model, *({"x": random(n)} for n in range(14)))


@pytest.mark.parametrize(("number", "lengths"), [(0.7, (10, 11, 30)), (3, (5, 2**24 // 3 + 2))])
def test_inexact_float_arithmetic_rounds_as_float32(number, lengths):
    text = """g (int64[1] n) => (int64[1] y) {
        real = Cast<to = 1>(n)
        scaled = Mul(real, number)
        size = Cast<to = 7>(scaled)
        zeros = ConstantOfShape(size)
        y = Shape(zeros)
    }"""
    check(parse(text, number=np.float32(number)), *({"n": np.array([n])} for n in lengths))


@pytest.mark.parametrize("scale", [0.7, 0.9, 0.6, 1.3, 1 / 3, 1 / 300])
def test_resize_rounds_its_length_as_ort_does(scale):
    # ORT 1.24 breaks a near tie the other way, so there no coordinate is rounded to nearest.
    rounding = "round_prefer_floor" if HAS_RECENT_SCHEMAS else "floor"
    inputs = random(1), None, floats(scale)
    model, _ = one_node("Resize", *inputs, symbolic=True, nearest_mode=rounding)
    check(model, *({"x0": random(n)} for n in (300, 310, 311, 600, 1000, 90_000)), oracle=on_ort)


def test_resize_to_a_multiple_of_the_input_size():
    text = """g (float[N, 2, L] x) => (float[N, 2, M] y) {
        shape = Shape(x)
        sizes = Mul(shape, factors)
        y = Resize<mode = "linear">(x, "", "", sizes)
    }"""
    model = parse(text, factors=[1, 1, 3])
    check_one_variant(model, *({"x": random(n, 2, length)} for n, length in ((1, 1), (3, 41))))


def test_a_new_kind_of_control_value_gets_its_own_variant():
    model, feeds = one_node("Pad", random(4), np.array([1, 2]), mode="wrap")
    pads = [1, 2], [9, 13], [4, 0]
    expected = lambda model, feeds: [np.pad(feeds["x0"], feeds["x1"], "wrap")]  # noqa: E731
    check(model, *(feeds | {"x1": np.array(pair)} for pair in pads), oracle=expected)
