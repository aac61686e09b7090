"""Depthwise convolution and pooling, in both layouts."""

import numpy as np
import pytest

from nxrt import target
from nxrt.jit import cache
from tests.support import check, kernel_names, parse, random, recorded_plans


def windowed(node, shape, channels_last, symbolic=False, element="float", **constants):
    """`node` turns `image` into `result`. With channels last, they are so on both sides."""
    rank = len(shape)
    to_last = [0, *range(2, rank), 1]
    order = to_last if channels_last else list(range(rank))
    sizes = ", ".join(f"n{d}" if symbolic and d != 1 else str(shape[d]) for d in order)
    text = f"""g ({element}[{sizes}] x) => ({element}[{", ".join("?" * rank)}] y) {{
        image = Transpose<perm = {np.argsort(order).tolist()}>(x)
        {node}
        y = Transpose<perm = {order}>(result)
    }}"""
    return parse(text, **constants), lambda shape: {"x": random(*shape).transpose(order).copy()}


def depthwise(shape, window, channels_last, multiplier=1, symbolic=False, **attributes):
    listed = "".join(
        f", {name} = {value!r}".replace("'", '"') for name, value in attributes.items()
    )
    node = f"summed = Conv<group = {shape[1]}{listed}>(image, w, b)\n result = Relu(summed)"
    filters = shape[1] * multiplier
    constants = {"w": random(filters, 1, *window), "b": random(filters)}
    return windowed(node, shape, channels_last, symbolic, **constants)


CASES = {
    "3x3": ((2, 24, 9, 14), (3, 3), {"pads": [1, 1, 1, 1]}),
    "strided": ((1, 13, 12, 19), (3, 3), {"pads": [0, 0, 1, 1], "strides": [2, 2]}),
    "window as large as the image": ((1, 16, 7, 7), (7, 7), {"pads": [3, 3, 3, 3]}),
    "dilated": ((1, 8, 10, 11), (2, 3), {"pads": [2, 4, 1, 3], "dilations": [3, 2]}),
    "padding wider than the window": ((1, 8, 3, 4), (2, 2), {"pads": [3, 4, 3, 5]}),
    "padding where the window is 1": ((1, 8, 5, 6), (1, 3), {"pads": [1, 1, 0, 1]}),
    "one pixel": ((1, 8, 1, 1), (3, 3), {"pads": [1, 1, 1, 1]}),
    "three channels": ((1, 3, 9, 10), (3, 3), {"pads": [1, 1, 1, 1]}),
    "two filters each": ((1, 9, 6, 9), (3, 3), {"pads": [1, 1, 1, 1], "multiplier": 2}),
    "1-D": ((2, 12, 37), (9,), {"pads": [8, 0]}),
    "3-D": ((1, 8, 3, 4, 5), (2, 3, 2), {"pads": [1, 1, 0, 0, 1, 1]}),
    "pointwise": ((1, 8, 5, 6), (1, 1), {"strides": [2, 2]}),
}


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_depthwise(case, channels_last):
    shape, window, attributes = CASES[case]
    model, feeds = depthwise(shape, window, channels_last, **attributes)
    check(model, feeds(shape))


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    "attributes", [{"pads": [2, 2, 2, 2]}, {"auto_pad": "SAME_LOWER", "strides": [2, 2]}]
)
def test_one_depthwise_kernel_serves_every_size(attributes, channels_last):
    model, feeds = depthwise((1, 10, 1, 1), (5, 5), channels_last, symbolic=True, **attributes)
    sizes = [(1, 1, 1), (2, 3, 6), (1, 7, 7), (1, 2, 8), (1, 15, 14), (1, 4, 131)]
    with recorded_plans() as plans:
        check(model, *(feeds((n, 10, height, width)) for n, height, width in sizes))
    assert len(plans) == 1


@pytest.mark.parametrize(
    "node",
    [
        "result = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(image)",
        "result = MaxPool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(image)",
        "result = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(image)",
        "summed = Conv<group = 20, pads = [1, 1, 1, 1]>(image, w)\n result = Sigmoid(summed)",
    ],
)
def test_channels_last_windows_take_one_step_and_no_padded_copy(node):
    shape = 2, 20, 12, 17
    model, feeds = windowed(node, shape, True, w=random(20, 1, 3, 3))
    with recorded_plans() as plans:
        check(model, feeds(shape))
    assert kernel_names(plans[0]) == ["loops"]


def test_pooling_passes_nan_on_and_never_takes_the_padding():
    node = "result = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(image)"
    model, _ = windowed(node, (1, 8, 5, 9), True)
    x = -abs(random(1, 5, 9, 8)) - 1
    x[0, 2, 4, 3] = np.nan

    def oracle(_, feeds):
        padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-np.inf)
        return [np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)).max((-2, -1))]

    check(model, {"x": x}, oracle=oracle, tolerance=0)


def test_two_windows_over_one_input_add_up():
    node = """a = Conv<group = 8, pads = [1, 1, 1, 1]>(image, small)
        b = Conv<group = 8, pads = [2, 2, 2, 2]>(image, large)
        both = Add(a, b)
        result = Add(both, image)"""
    weights = {"small": random(8, 1, 3, 3), "large": random(8, 1, 5, 5)}
    model, feeds = windowed(node, (1, 8, 6, 11), True, **weights)
    check(model, feeds((1, 8, 6, 11)))


def test_a_change_of_layout_follows_the_windows_as_a_step_of_its_own():
    model = parse(
        """g (float[1, 9, 14, 16] x) => (float[1, 16, 9, 14] y) {
            image = Transpose<perm = [0, 3, 1, 2]>(x)
            summed = Conv<group = 16, pads = [1, 1, 1, 1]>(image, w)
            y = Relu(summed)
        }""",
        w=random(16, 1, 3, 3),
    )
    with recorded_plans() as plans:
        check(model, {"x": random(1, 9, 14, 16)})
    assert kernel_names(plans[0]) == ["loops", "loops"]


def test_half_precision_depthwise():
    node = "result = Conv<group = 16, pads = [1, 1, 1, 1]>(image, w)"
    weights = random(16, 1, 3, 3, dtype=np.float16)
    model, _ = windowed(node, (1, 16, 5, 9), True, element="float16", w=weights)
    check(model, {"x": random(1, 5, 9, 16, dtype=np.float16)})


@pytest.mark.parametrize("level", ["x86-64-v4", "x86-64-v2", "armv8-a"])
def test_sliding_compiles_for_other_cpus(level):
    model, feeds = depthwise((1, 10, 1, 1), (3, 3), True, symbolic=True, pads=[1, 1, 1, 1])
    with recorded_plans() as plans:
        check(model, feeds((1, 10, 4, 9)))
    [[launch]] = plans[0]
    assert cache.object_code(launch.closure.kernel, target.LEVELS[level]).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("op", "size", "stride", "dilation", "splits"),
    [
        ("MaxPool", 28, 1, 1, False),
        ("MaxPool", 500, 1, 1, True),
        ("MaxPool", 97, 1, 2, True),
        ("AveragePool", 101, 2, 1, True),
        ("AveragePool", 64, 64, 1, False),
    ],
)
def test_long_overlapping_windows_share_blocks(op, size, stride, dilation, splits):
    geometry = f"kernel_shape = [{size}], strides = [{stride}], dilations = [{dilation}]"
    model = parse(f"g (float[1, 2, n] x) => (y) {{ y = {op}<{geometry}, pads = [9, 20]>(x) }}")
    with recorded_plans() as plans:
        check(model, *({"x": random(1, 2, size * dilation + more)} for more in (-20, 0, 333)))
    kernels = (launch.closure.kernel for wave in plans[0] for launch in wave)
    counted = op == "AveragePool"  # One more fold counts the elements outside the padding.
    assert (sum(x.source.count("_total = ") for x in kernels) - counted > 1) == splits
