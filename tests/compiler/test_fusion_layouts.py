"""Transposes, slices and joins: strides, shuffles and the producer's store."""

import numpy as np
import pytest

from tests.support import check, kernel_names, one_node, parse, random, recorded_plans

EXACT_TYPES = [np.bool_, np.uint8, np.float16, np.float32, np.int64]


def transposed(order):
    return lambda _, feeds: [feeds["x0"].transpose(order)]


@pytest.mark.parametrize("dtype", EXACT_TYPES)
def test_one_transposition_serves_every_size(dtype):
    model, _ = one_node("Transpose", random(1, 1, 1, dtype=dtype), perm=[0, 2, 1], symbolic=True)
    shapes = [(1, 1, 1), (2, 7, 9), (1, 64, 16), (2, 301, 83), (1, 3, 500), (1, 0, 9)]
    feeds = ({"x0": random(*shape, dtype=dtype)} for shape in shapes)
    check(model, *feeds, oracle=transposed([0, 2, 1]), tolerance=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    "shape", [(2, 101), (101, 2), (3, 101), (101, 3), (4, 77), (77, 6), (5, 7)]
)
def test_transposing_a_few_channels(shape, dtype):
    model, feeds = one_node("Transpose", random(*shape, dtype=dtype), perm=[1, 0])
    check(model, feeds, oracle=transposed([1, 0]), tolerance=0)


def test_a_product_stores_its_result_transposed():
    model = parse(
        """g (float[B, M, 29] x, float[B, 21, M] other) => (float[B, 21, M] y) {
            product = MatMul(x, w)
            turned = Transpose<perm = [0, 2, 1]>(product)
            y = Add(turned, other)
        }""",
        w=random(29, 21),
    )
    sizes = [(1, 1), (3, 7), (2, 203)]
    with recorded_plans() as plans:
        check(model, *({"x": random(b, m, 29), "other": random(b, 21, m)} for b, m in sizes))
    assert kernel_names(plans[0]) == ["matmul"]


def test_an_image_is_normalised_and_turned_in_one_step():
    model = parse(
        """g (uint8[N, H, W, 3] image) => (float[N, 3, H, W] y) {
            pixels = Cast<to = 1>(image)
            centred = Sub(pixels, mean)
            y = Transpose<perm = [0, 3, 1, 2]>(centred)
        }""",
        mean=random(3),
    )
    shapes = [(1, 1, 1, 3), (2, 31, 45, 3)]
    with recorded_plans() as plans:
        check(model, *({"image": random(*shape, dtype=np.uint8)} for shape in shapes))
    assert kernel_names(plans[0]) == ["loops"]


@pytest.mark.parametrize("step", [-1, -2, 2, 3, 5])
def test_a_slice_is_a_stride(step):
    model = parse(
        """g (float[N, M] x) => (float[N, ?] y) {
            part = Slice(x, start, end, axis, step)
            y = Neg(part)
        }""",
        start=[0 if step > 0 else -1],
        end=[10**6 * step],
        axis=[1],
        step=[step],
    )
    with recorded_plans() as plans:
        check(model, {"x": random(1, 1)}, {"x": random(3, 131)}, tolerance=0)
    assert kernel_names(plans[0]) == ["loops"]


@pytest.mark.parametrize(("op", "dtype"), [("Xor", np.bool_), ("Sub", np.float32)])
def test_a_broadcast_may_show_only_at_run_time(op, dtype):
    model, _ = one_node(op, *[random(1, 1, dtype=dtype)] * 2, symbolic=True)
    pairs = [((3, 1), (1, 77)), ((2, 131), (2, 1)), ((5, 7), (5, 7)), ((1, 1), (1, 1))]
    feeds = (
        {"x0": random(*a, dtype=dtype), "x1": random(*b, dtype=dtype, seed=1)} for a, b in pairs
    )
    check(model, *feeds, tolerance=0)


def test_producers_write_straight_into_a_join():
    model = parse(
        """g (float[N, 29] x) => (float[N, 30] y) {
            a = Tanh(x)
            b = MatMul(x, w)
            y = Concat<axis = 1>(a, b)
        }""",
        w=random(29, 21),
    )
    with recorded_plans() as plans:
        check(model, {"x": random(13, 29)})
    assert len(plans[0]) == 1
    assert sorted(kernel_names(plans[0])) == ["loops", "matmul"]
