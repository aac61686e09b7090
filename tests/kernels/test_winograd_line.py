"""Winograd's method along one axis: where it is used, and that outputs keep to their windows."""

import numpy as np
import pytest

from tests.support import (
    Fixed,
    check,
    kernel_names,
    nxrt_session,
    one_node,
    parse,
    random,
    recorded_plans,
)

CHANNELS, FILTERS = 64, 80
TOLERANCE = 5e-5


def convolution(w, attributes=""):
    text = f"g (float[n, {w.shape[1]}, length] x) => (y) {{ y = Conv{attributes}(x, w) }}"
    return parse(text, w=w)


def convolver(w, attributes="", **options):
    with recorded_plans() as plans:
        session = nxrt_session(convolution(w, attributes), **options)
    assert "winograd_line" in kernel_names(plans[0])
    return lambda x: session.run(None, {"x": x})[0]


def directly(x, w, dilation=1):
    reach = (w.shape[2] - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), reach, 2)[..., ::dilation]
    with np.errstate(invalid="ignore"):
        return np.einsum("nclt,fct->nfl", windows, w)


@pytest.mark.parametrize(("taps", "dilation"), [(5, 1), (7, 2), (9, 1), (10, 3)])
def test_an_output_s_error_follows_its_own_window(taps, dilation):
    w, x = random(FILTERS, CHANNELS, taps, seed=1), random(2, CHANNELS, 300)
    x[0, :, 41], x[0, 3, 90], x[0, :, 150:200] = 1e12, -1e4, 0
    x[1] *= np.logspace(-30, 30, 300, dtype=np.float32)
    y = convolver(w, f"<dilations = [{dilation}]>")(x)
    terms = np.sqrt(directly(x.astype(float) ** 2, np.ones_like(w), dilation))
    assert (abs(y - directly(x, w, dilation)) <= 2e-5 * terms).all()


def test_what_is_not_finite_stays_in_its_windows():
    w, x = random(FILTERS, CHANNELS, 7, seed=1), random(1, CHANNELS, 99)
    x[0, 5, 0], x[0, 63, 30], x[0, 0, 61], x[0, 9, 98] = np.nan, np.inf, -np.inf, np.nan
    np.testing.assert_allclose(convolver(w)(x), directly(x, w), atol=1e-3)


def test_the_result_does_not_depend_on_the_cores():
    w, x = random(FILTERS, CHANNELS, 7, seed=1), random(1, CHANNELS, 333)
    x[0, :, 100] *= 1e3
    first, *others = (convolver(w, cores=cores)(x) for cores in (1, 3, 64))
    np.testing.assert_array_equal(others, [first] * 2)


@pytest.mark.parametrize(
    ("space", "window", "attributes", "used"),
    [
        ((200,), (3,), {"pads": [1, 1]}, True),
        ((200,), (4,), {"pads": [3, 0]}, True),
        ((200,), (6,), {"auto_pad": "SAME_LOWER"}, True),
        ((200, 1), (5, 1), {}, True),
        ((3, 99), (1, 7), {"pads": [0, 3, 0, 3]}, True),
        ((200,), (2,), {}, False),
        ((8,), (5,), {}, False),
        ((200,), (5,), {"strides": [2]}, False),
        ((400,), (5,), {"dilations": [49]}, False),
        ((99, 2), (5, 1), {}, False),
        ((3, 99), (1, 5), {"pads": [1, 0, 1, 0]}, False),
    ],
)
def test_it_is_used_for_long_lines(space, window, attributes, used):
    weights = Fixed(random(128, 128, *window, seed=1)), Fixed(random(128))
    with recorded_plans() as plans:
        check(
            *one_node("Conv", random(2, 128, *space), *weights, **attributes), tolerance=TOLERANCE
        )
    assert ("winograd_line" in kernel_names(plans[0])) == used


@pytest.mark.parametrize("change", [abs, np.rint, lambda w: w * (w > 1), lambda w: w * 1e20])
def test_weights_that_promise_exact_results_or_may_overflow_are_left_alone(change):
    with recorded_plans() as plans:
        w = change(random(FILTERS, CHANNELS, 5, seed=1))
        check(convolution(w), {"x": random(1, CHANNELS, 50)})
    assert "winograd_line" not in kernel_names(plans[0])
