"""An image that several kernels read lives inside the Concat or the padded copy that holds it."""

import pytest

from tests.support import check, parse, random, recorded_plans


def copies_in(body, channels, *shapes, outputs="y"):
    """How many steps only move the result of the first convolution, `a`."""
    weights = {
        "w": random(channels, 4, 1, 1),
        "w3": random(8, channels, 3, 3),
        "w2": random(5, 2 * channels, 1, 1),
    }
    text = f"g (float[n, 4, h, v] x) => ({outputs}) {{ a = Conv(x, w)  {body} }}"
    with recorded_plans() as plans:
        check(parse(text, **weights), *({"x": random(n, 4, h, w)} for n, h, w in shapes))
    steps = [launch.step for wave in plans[0] for launch in wave]
    home = next(step for step in steps if hasattr(step, "epilogue")).epilogue.store.buffer
    stores = [step.store for step in steps if hasattr(step, "store")]
    return sum(getattr(store.value, "buffer", None) is home for store in stores)


SKIP = """p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
    s = Constant<value = float[4] {1, 1, 2, 2}>()  u = Resize<mode = "linear">(p, , s)
    c = Concat<axis = 1>(u, a)  y = Conv(c, w2)"""


@pytest.mark.parametrize(("channels", "copies"), [(16, 0), (15, 1)])
def test_a_skip_connection_is_stored_in_its_concat(channels, copies):
    assert copies_in(SKIP, channels, (2, 6, 4), (1, 2, 2), (0, 4, 4)) == copies


def test_an_image_with_other_readers_is_stored_with_its_padding():
    body = "y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(a, w3)  z = GlobalAveragePool(a)"
    assert copies_in(body, 16, (2, 6, 5), (1, 1, 1), outputs="y, z") == 0


def test_only_one_place_can_hold_an_image():
    assert copies_in("c = Concat<axis = 1>(a, a)  y = Conv(c, w2)", 16, (2, 3, 5)) == 1


@pytest.mark.slow
def test_a_cropped_image_keeps_a_buffer_of_its_own():
    body = """zero = Constant<value_ints = [0]>()  end = Constant<value_ints = [2]>()
        b = Slice(a, zero, end, end)  c = Concat<axis = 1>(b, b)  y = Conv(c, w2)
        z = GlobalAveragePool(a)"""
    assert copies_in(body, 16, (2, 5, 3), (1, 2, 3), outputs="y, z") == 2
