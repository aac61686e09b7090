"""RoiAlign and MaxRoiPool, on regions that are reversed, vast or outside the image."""

import numpy as np
import pytest

from tests.parity.sweep import compare, ints, pick, plain_values, seeded


def regions(rng):
    for _ in range(40):
        x = plain_values(rng, (2, pick(rng, (1, 5)), *rng.integers(1, 6, 2)))
        boxes = np.round(rng.uniform(-3, 8, (pick(rng, (0, 1, 1, 3)), 4)) * 2) / 2
        boxes[:, 2:] = boxes[:, :2] + pick(rng, (boxes[:, 2:], abs(boxes[:, 2:])))
        yield x, boxes.astype(np.float32), rng.integers(0, 2, len(boxes))
    yield np.ones((1, 1, 2, 2), np.float32), np.float32([[0, 0, 1e5, 1]]), ints(0)
    yield np.ones((1, 1, 0, 2), np.float32), np.float32([[3, 4, 5, 6]]), ints(0)


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "avg"},
        pytest.param({"mode": "max", "sampling_ratio": 2}, marks=pytest.mark.slow),
        pytest.param({"mode": "avg", "opset": 10, "spatial_scale": 0.5}, marks=pytest.mark.slow),
    ],
)
def test_roi_align(attributes):
    cases = regions(seeded("RoiAlign"))
    compare("RoiAlign", cases, output_height=2, output_width=3, least=25, **attributes)


@pytest.mark.slow
def test_max_roi_pool():
    cases = [
        (x, np.hstack([images[:, None] - 0.5, boxes], dtype=np.float32))
        for x, boxes, images in regions(seeded("MaxRoiPool"))
    ]
    compare("MaxRoiPool", cases, pooled_shape=[2, 3], least=40)
