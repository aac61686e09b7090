"""Nearest-neighbour upsampling and transposed convolutions fuse with their neighbours."""

import pytest

from tests.support import check, kernel_names, parse, random, recorded_plans

W = random(8, 8, 1, 1)


def steps_of(text, *shapes, **constants):
    with recorded_plans() as plans:
        check(parse(text, w=W, **constants), *({"x": random(*shape)} for shape in shapes))
    return [launch.step for wave in plans[0] for launch in wave], kernel_names(plans[0])


def resize(scales):
    return f"""s = Constant<value = float[4] {{1, 1, {scales}}}>()
        u = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(a, , s)"""


def test_a_pyramid_of_free_sizes_adds_without_a_copy():
    text = f"""g (float[n, 8, h, w] x) => (y) {{
        c = Conv(x, w)  a = MaxPool<kernel_shape = [2, 4], strides = [2, 4]>(c)  {resize("2, 4")}
        b = Add(c, u)  y = Conv(b, w) }}"""
    steps, _ = steps_of(text, (2, 8, 6, 12), (1, 8, 2, 4), (0, 8, 4, 4))
    upsampled = steps[-2].store.value.operands[1]
    assert upsampled.buffer is steps[2].store.buffer
    assert steps[2].store.value.op == "maximum"


@pytest.mark.parametrize("scales", ["2, 2", "3, 1"])
def test_a_concat_of_upsampled_images_keeps_the_channels_last(scales):
    text = f"""g (float[2, 8, 5, 6] x) => (y) {{
        a = Conv(x, w)  {resize(scales)}  b = Concat<axis = 1>(u, other)  y = Conv(b, w2) }}"""
    other = random(2, 4, *((10, 12) if scales == "2, 2" else (15, 6)))
    steps, names = steps_of(text, (2, 8, 5, 6), w2=random(8, 12, 1, 1), other=other)
    assert names == ["loops", "matmul", "loops", "loops", "matmul"]
    assert steps[2].store.buffer is steps[3].store.buffer is steps[4].a.buffer


def transposed(after, kernel=2, pad=0, outputs="y"):
    text = f"""g (float[n, 8, h, w] x) => ({outputs}) {{
        t = ConvTranspose<strides = [2, 2], pads = {[pad] * 4}>(x, up, bias)  {after} }}"""
    constants = {"up": random(8, 8, kernel, kernel), "bias": random(8), "gain": random(8, 1, 1)}
    return steps_of(text, (2, 8, 3, 5), (1, 8, 1, 1), **constants)


SWISH = "g = Mul(t, gain)  s = Sigmoid(g)  m = Mul(g, s)  y = Conv(m, w)"


def test_the_maps_after_a_transposed_convolution_are_its_epilogue():
    assert transposed(SWISH)[1] == ["loops", "thin", "thin", "matmul"]


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "pad"), [(4, 1), (3, 0), (1, 0)])
def test_cropped_uneven_and_empty_phases_take_the_maps_too(kernel, pad):
    steps, _ = transposed(SWISH, kernel, pad)
    last_phase = [step for step in steps if hasattr(step, "epilogue")][-2]
    assert last_phase.epilogue.store.value.op == "multiply"


def test_a_result_that_others_read_ends_the_epilogue():
    steps, names = transposed("g = Relu(t)  y = Conv(g, w)", outputs="y, t")
    assert names.count("matmul") + names.count("thin") == 3
    assert steps[1].epilogue.store.value.op == "add"


def test_a_map_of_a_whole_image_stays_outside():
    steps, _ = transposed("p = GlobalMaxPool(t)  y = Sub(t, p)")
    assert steps[1].epilogue.store.value.op == "add"
