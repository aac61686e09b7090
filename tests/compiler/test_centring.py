"""A norm of a constant row is exactly 0, however it is spelled."""

import numpy as np
import pytest

from tests.support import nxrt_session, parse, random

LEVELS = np.float32([1234.567, 0.1, -40000.3, 98765.4, 1e6 + 0.7, 3e30, 0, 1e-30])
SPELLED = """m = ReduceMean(x, axes)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean(s, axes)
    e = Add(v, tiny)  r = Sqrt(e)  y = Div(d, r)"""
NORMS = {
    "layer": "y = LayerNormalization<epsilon = 1e-12>(x, row)",
    "skip layer": """t = Reshape(x, rows)  z = Sub(t, t)
        y = com.microsoft.SkipLayerNormalization(t, z, row)""",
    "spelled out": SPELLED,
    "instance": "y = InstanceNormalization(x, ones, zeros)",
    "group": "y = GroupNormalization<num_groups = 2>(x, ones, zeros)",
    "group, as PyTorch exports it": """c = Conv(x, identity)  g = Reshape(c, groups)
        y = InstanceNormalization(g, two_ones, two_zeros)""",
    "mean and variance": "y = MeanVarianceNormalization<axes = [2, 3]>(x)",
}


def norm(body, shape="n, 6, h, 77"):
    model = parse(
        f"g (float[{shape}] x) => (y) {{ {body} }}",
        row=np.ones(77, np.float32),
        ones=np.ones(6, np.float32),
        zeros=np.zeros(6, np.float32),
        two_ones=np.ones(2, np.float32),
        two_zeros=np.zeros(2, np.float32),
        identity=np.eye(6, dtype=np.float32)[..., None, None],
        tiny=np.float32(1e-12),
        axes=np.array([-1]),
        rows=np.array([0, -1, 77]),
        groups=np.array([0, 2, -1]),
    )
    return nxrt_session(model)


@pytest.mark.parametrize("name", NORMS)
def test_constant_rows_give_zeros(name):
    session = norm(NORMS[name])
    for height in (1, 13, 300):
        x = np.broadcast_to(LEVELS[:, None, None, None], (LEVELS.size, 6, height, 77)).copy()
        [y] = session.run(None, {"x": x})
        assert y.size == x.size
        assert not y.any()


@pytest.mark.parametrize("place", [0, 1, -1])
def test_an_outlier_costs_no_precision(place):
    x = np.zeros((3, 40_000), np.float32)
    x[:, place], x[1:, 5:9] = (0.1, 1e4, -7e9), random(2, 4)
    [y], wide = norm(SPELLED, "n, w").run(None, {"x": x}), x.astype(float)
    wanted = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-12)
    np.testing.assert_allclose(y, wanted, rtol=2e-5, atol=1e-7)


def test_a_shared_mean_keeps_its_infinities_and_its_empty_rows():
    model = parse("g (float[n, w] x) => (m, y) { m = ReduceMean(x, a)  y = Sub(x, m) }", a=[1])
    session = nxrt_session(model)
    means, _ = session.run(None, {"x": np.float32([[np.inf] * 3, [-np.inf, 1, -2], [2, 5, 8]])})
    assert means.tolist() == [[np.inf], [-np.inf], [5]]
    means, y = session.run(None, {"x": np.zeros((2, 0), np.float32)})
    assert (means.shape, y.shape) == ((2, 1), (2, 0))
