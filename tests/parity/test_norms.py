"""Softmax and the norms, beside ORT."""

import numpy as np
import pytest

from tests.parity.sweep import compare, odd_shape, odd_values, pin_difference, plain_values, seeded

LOOSE = (1e-4, 2e-5)
NOT_FINITE = (np.nan, np.inf, -np.inf)
SIZES = (0, 1, 3, 5, 17)


def images(rng, rank, channels=None, among=NOT_FINITE, share=0.01):
    for _ in range(40):
        shape = odd_shape(rng, rank, SIZES)
        shape = (shape[0], channels, *shape[2:]) if channels else shape
        yield odd_values(rng, shape, share=share, among=among)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("opset", "axis"), [(11, 1), (13, -1), (13, 0)])
def test_softmax(op, opset, axis):
    among = (-np.inf, -3e38, 1e4, -1e4, 0, 2, *NOT_FINITE * (op != "Hardmax"))
    cases = [(x,) for x in images(seeded(op, opset, axis), 3, among=among, share=0.1)]
    compare(op, cases, opset=opset, axis=axis, tolerance=LOOSE)


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(
    ("op", "opset", "parameters", "outputs"),
    [("LayerNormalization", 17, 2, 3), ("RMSNormalization", 23, 1, 1)],
)
def test_row_norms(op, opset, parameters, outputs, axis):
    rng = seeded(op, axis)
    cases = [
        (x, *(plain_values(rng, x.shape[axis:]) for _ in range(parameters)))
        for x in images(rng, 3, among=[np.nan])
    ]
    compare(op, cases, opset=opset, axis=axis, outputs=outputs, tolerance=LOOSE)


@pytest.mark.parametrize(
    ("op", "parameters", "attributes"),
    [
        ("InstanceNormalization", 2, {}),
        ("GroupNormalization", 2, {"num_groups": 2}),
        ("BatchNormalization", 4, {}),
        ("BatchNormalization", 4, {"training_mode": 1, "outputs": 3}),
    ],
)
def test_channel_norms(op, parameters, attributes):
    rng = seeded(op, attributes)
    cases = [
        (x, *(abs(plain_values(rng, (6,))) for _ in range(parameters)))
        for x in images(rng, 4, channels=6, share=0.001)
    ]
    compare(op, cases, tolerance=LOOSE, **attributes)


def test_hardmax_never_marks_a_nan():
    compare("Hardmax", [(np.float32([[1, np.nan, 2], [np.nan, 1, 2], [np.nan] * 3]),)])


@pytest.mark.parametrize("axes", [{}, {"axes": [1, 1, -1]}, {"axes": [1, 7]}])
def test_mean_variance_normalization(axes):
    x = odd_values(seeded(axes), (2, 30, 4), share=0.005, among=NOT_FINITE)
    cases = [(x,), (x * np.float32(1e-9),), (x[:0],)]
    compare("MeanVarianceNormalization", cases, tolerance=LOOSE, **axes)


def test_norms_that_keep_their_range_where_ort_does_not():
    for scale in (1e-30, 1e30):
        x = np.float32([[3 * scale, 4 * scale]])
        pin_difference("LpNormalization", [x], ort_gives=0 * x, nxrt_gives=np.float32([[0.6, 0.8]]))
    x = np.ones((1, 4), np.float32)
    sides = {"ort_gives": x * np.nan, "nxrt_gives": 0 * x}
    pin_difference("MeanVarianceNormalization", [x], axes=[1], **sides)


@pytest.mark.parametrize("attributes", [{"size": 3}, {"size": 9, "beta": 0.5, "alpha": 0.3}])
def test_local_response(attributes):
    compare("LRN", [(x,) for x in images(seeded("LRN"), 4, share=0)], **attributes)


def test_local_response_keeps_a_nan_in_its_windows():
    """ORT's running sum carries it into every later channel."""
    x = np.float32([np.nan, 0, 0, 0]).reshape(1, 4, 1, 1)
    ours = np.float32([np.nan, np.nan, 0, 0]).reshape(x.shape)
    pin_difference("LRN", [x], ort_gives=x + np.nan, nxrt_gives=ours, size=3)


@pytest.mark.parametrize(("order", "axis"), [(1, 0), (2, -1)])
def test_lp_normalization(order, axis):
    cases = [(x,) for x in images(seeded(order), 3, among=(0, 0, 0, *NOT_FINITE), share=0.1)]
    compare("LpNormalization", cases, p=order, axis=axis)
