"""Winograd's method mixes the pixels of a tile, but no output may show that."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from nxrt.tools.work import sizes_given
from tests import support
from tests.ops.test_products import convolution
from tests.support import Fixed, check, nxrt_session, one_node, random, recorded_plans


def winograd_sides(plans, **free):
    """The side of each launch's tiles, in a run with these free sizes."""
    closures = (launch.closure for wave in plans[-1] for launch in wave)
    sizes = sizes_given(lambda symbol: free[symbol.name])
    return [
        sizes(x.arguments[x.kernel.names.index("outputs")])
        for x in closures
        if x.kernel.name == "winograd"
    ]


def test_winograd_serves_every_image_size():
    shapes = [(1, 1, 1), (0, 4, 4), (2, 5, 9), (1, 4, 8), (3, 23, 18)]
    with recorded_plans() as plans:
        check(convolution(35, 83, "NHW"), *({"x": random(n, 35, h, w)} for n, h, w in shapes))
    assert len(plans) == 1
    assert winograd_sides(plans) == [4]


def test_winograd_takes_small_tiles_on_a_small_image():
    with recorded_plans() as plans:
        check(convolution(96, 70, (1, 6, 7), (0, 1, 2, 0)), {"x": random(1, 96, 6, 7)})
    assert winograd_sides(plans) == [2]


def test_each_run_of_a_free_batch_chooses_its_tiles():
    # 150 channels leave a part of a block, and 13 images a second block of tiles.
    batches = 1, 2, 3, 13, 0
    with recorded_plans() as plans:
        check(convolution(150, 70, ("N", 7, 7)), *({"x": random(n, 150, 7, 7)} for n in batches))
    assert len(plans) == 1
    assert [winograd_sides(plans, N=n) for n in batches[:4]] == [[2], [2], [4], [4]]
    [launch] = (x for wave in plans[0] for x in wave if x.closure.kernel.name == "winograd")
    assert max(x.buffer.size for x in launch.addresses if x.buffer.kind == "weight") < 36 * 150 * 70


@pytest.mark.parametrize("filters", [16, 20])
def test_few_filters_are_finished_several_tiles_at_a_time(filters):
    shapes = (1, 16, 5, 32), (2, 16, 9, 33), (1, 16, 3, 130)
    with recorded_plans() as plans:
        check(convolution(16, filters, "NHW"), *({"x": random(*shape)} for shape in shapes))
    assert winograd_sides(plans) == [4]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_winograd_keeps_a_non_finite_value_in_its_window(poison):
    x = random(1, 35, 13, 11)
    x[0, 3, 5, 6] = x[0, 34, 0, 10] = poison
    model = convolution(35, 83, "NHW")
    with recorded_plans() as plans:
        check(model, {"x": x}, oracle=support.on_reference)
    assert winograd_sides(plans)


def directly(x, weights, pads):
    """In float64: the convolution, and for each output the scale of its own window's terms."""
    top, left, bottom, right = pads
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (top, bottom), (left, right)])
    windows, weights = sliding_window_view(padded, (3, 3), (2, 3)), weights.astype(float)
    squares = np.einsum("nchwij,fc->nfhw", windows**2, (weights**2).mean((2, 3)), optimize=True)
    return np.einsum("nchwij,fcij->nfhw", windows, weights, optimize=True), np.sqrt(squares)


def uneven_images(rng, shape):
    def pixels(share):
        return rng.random((shape[0], 1, *shape[2:])) < share

    x = rng.standard_normal(shape)
    yield x
    yield np.zeros(shape)
    for scale in (1, 1e-25, 1e25):
        yield x * pixels(0.1) * scale
    for spike in (1e2, 1e3, 1e5, 1e20):
        yield np.where(pixels(0.03), spike, x)
        yield np.where(rng.random(shape) < 1e-3, spike, x)
    for spread in (1, 3, 10):
        yield x * np.exp(spread * rng.uniform(-2, 2, (shape[0], 1, *shape[2:])))
    for axis in (2, 3):
        for edge in range(1, min(shape[axis], 7)):
            is_before = np.indices(shape)[axis] < edge
            yield from (x * is_before, x * ~is_before, np.where(is_before, x * 1e-4, x))


@pytest.mark.parametrize(
    ("side", "shape", "pads"),
    [
        (4, (2, 35, 23, 18), (1, 1, 1, 1)),
        (4, (2, 35, 21, 20), (3, 0, 2, 4)),
        (2, (1, 96, 6, 7), (0, 1, 2, 0)),
        (4, (3, 96, 7, 7), (1, 1, 1, 1)),  # The kernel transforms the weights.
    ],
)
@pytest.mark.parametrize("units", [1, 1e6], ids=["even channels", "a channel in other units"])
def test_an_outputs_error_is_bounded_by_its_own_window(side, shape, pads, units):
    weights, rng = random(70, shape[1], 3, 3), np.random.default_rng(0)
    weights[:, 0] /= units
    model, _ = one_node("Conv", random(*shape), Fixed(weights), pads=pads)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    with recorded_plans() as plans:
        session = nxrt_session(model)
    assert winograd_sides(plans, N=shape[0]) == [side]
    for x in uneven_images(rng, shape):
        if units != 1:
            x[:, 0] = units
        x = x.astype(np.float32)
        [got], (wanted, scale) = session.run(None, {"x0": x}), directly(x, weights, pads)
        assert (abs(got - wanted) <= 2e-4 * scale).all()


def changed(weights, position, value):
    weights[position] = value
    return weights


EXACTING = {
    "ones": lambda w: np.ones_like(w),
    "positive": abs,
    "one negative filter": lambda w: changed(w, 5, -abs(w[5])),
    "integers": lambda w: np.rint(w * 20),
    "one filter in sixteenths": lambda w: changed(w, 5, np.rint(w[5] * 4) / 16),
    "pruned": lambda w: w * (abs(w) > 0.7),
    "causal": lambda w: w * (np.arange(9) < 5).reshape(3, 3).astype(w.dtype),
    "one filter on two channels": lambda w: changed(w, (5, slice(2, None)), 0),
    "zeros": np.zeros_like,
}
ORDINARY = {
    "dead filters and channels": lambda w: changed(changed(w, slice(20), 0), np.s_[:, :20], 0),
    "trained in float16": lambda w: w.astype(np.float16).astype(np.float32),
    "trained in bfloat16": lambda w: (w.view(np.uint32) & 0xFFFF0000).view(np.float32),
}


@pytest.mark.parametrize("kind", [*EXACTING, *ORDINARY])
def test_weights_that_promise_exact_results_are_applied_directly(kind):
    weights = (EXACTING | ORDINARY)[kind](random(70, 35, 3, 3))
    x = random(2, 35, 23, 18, dtype=np.uint8).astype(np.float32)
    model, feeds = one_node("Conv", x, Fixed(weights), pads=[1] * 4)
    with recorded_plans() as plans:
        check(model, feeds, tolerance=0 if kind in ("ones", "integers") else None)
    assert winograd_sides(plans) == [4] * (kind in ORDINARY)
