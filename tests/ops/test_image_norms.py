"""Norms between convolutions keep the channels last, and take their statistics in one pass."""

import numpy as np
import pytest

from tests.support import check, kernel_names, nxrt_session, parse, random, recorded_plans

SPELLINGS = {
    "group": "m = GroupNormalization<num_groups = {groups}>(c, gamma, beta)",
    "exported": """rows = Reshape(c, grouped)  i = InstanceNormalization(rows, ones, zeros)
        shape = Shape(c)  r = Reshape(i, shape)  s = Mul(r, gamma3)  m = Add(s, beta3)""",
    "by hand": """rows = Reshape(c, grouped)  mean = ReduceMean(rows, last)  d = Sub(rows, mean)
        q = Pow(d, two)  v = ReduceMean(q, last)  e = Add(v, epsilon)  root = Sqrt(e)
        i = Div(d, root)  shape = Shape(c)  r = Reshape(i, shape)  s = Mul(r, gamma3)
        m = Add(s, beta3)""",
    "instance": "m = InstanceNormalization(c, gamma, beta)",
}


def normalized(spelling, channels, groups, space="h, w", end="y = Identity(m)"):
    """A norm after a convolution that changes nothing, and so rounds nothing."""
    ones = [1] * len(space.split(","))
    gamma, beta = random(channels, seed=1), random(channels, seed=2)
    body = SPELLINGS[spelling].format(groups=groups)
    constants = {
        "w": np.eye(channels, dtype="f").reshape(channels, channels, *ones),
        "gamma": gamma, "beta": beta, "grouped": [0, groups, -1], "last": [2],
        "gamma3": gamma.reshape(-1, *ones), "beta3": beta.reshape(-1, *ones),
        "ones": np.ones(groups, "f"), "zeros": np.zeros(groups, "f"),
        "two": np.float32(2), "epsilon": np.float32(1e-5),
    }  # fmt: skip
    text = f"g (float[n, {channels}, {space}] x) => (y) {{ c = Conv(x, w)  {body}  {end} }}"
    return parse(text, **constants)


def in_float64(groups):
    def oracle(_, feeds):
        x = feeds["x"].astype(float)
        if not x.size:
            return [feeds["x"]]
        rows, channels = x.reshape(len(x), groups, -1), x.shape[1]
        with np.errstate(invalid="ignore"):
            y = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
        gamma, beta = (random(channels, seed=i).reshape(-1, *[1] * (x.ndim - 2)) for i in (1, 2))
        return [(y.reshape(x.shape) * gamma + beta).astype(np.float32)]

    return oracle


@pytest.mark.parametrize(
    ("spelling", "groups"), [("group", 5), ("exported", 5), ("by hand", 5), ("instance", 20)]
)
def test_a_norm_between_convolutions_transposes_nothing(spelling, groups):
    model = normalized(spelling, 20, groups, end="y = Conv(m, w)")
    # 1,638 pixels are the fewest that make two parts.
    shapes = (2, 20, 5, 7), (1, 20, 1, 1), (1, 20, 1, 1637), (3, 20, 39, 42)
    with recorded_plans() as plans:
        check(model, *({"x": random(*shape)} for shape in shapes), oracle=in_float64(groups))
    [waves] = plans
    assert kernel_names(waves) == [
        "loops", "thin", "channel_sums", "group_moments", "loops", "loops", "matmul"
    ]  # fmt: skip


@pytest.mark.parametrize("shape", [(0, 20, 3, 4), (2, 20, 0, 4)])
def test_an_empty_image_has_no_statistics(shape):
    check(normalized("group", 20, 5), {"x": random(*shape)}, oracle=in_float64(5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("channels", "groups", "space", "is_taken"),
    [(3, 3, (9, 8), False), (4, 1, (9, 8), True), (6, 2, (70,), True), (6, 6, (3, 4, 5), True)],
)
def test_any_rank_and_any_groups(channels, groups, space, is_taken):
    model = normalized("exported", channels, groups, ", ".join(map(str, space)))
    with recorded_plans() as plans:
        check(model, {"x": random(2, channels, *space)}, oracle=in_float64(groups))
    assert ("channel_sums" in kernel_names(plans[0])) == is_taken


def test_the_statistics_keep_their_digits():
    session, noise = nxrt_session(normalized("group", 20, 5)), random(1, 20, 64, 64)

    def error(x):
        [got], [wanted] = session.run(None, {"x": x}), in_float64(5)(None, {"x": x})
        return abs(got - wanted).max() / abs(wanted).max()

    # Each group has a mean of exactly 1e6, so only its variance could go wrong.
    steps = np.rint(noise[..., :32] * 4)
    assert error(np.concatenate([steps, -steps], -1) + 1e6) < 1e-6
    assert error(np.full_like(noise, 12345.678)) == 0
    noise[0, :, 0, 0] = 1e7
    assert error(noise) < 1e-6


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("pixel", [0, 3])
def test_a_non_finite_value_stays_in_its_image(poison, pixel):
    x = random(2, 20, 4, 4)
    x[1, 4, 0, pixel] = poison
    [y] = nxrt_session(normalized("group", 20, 5)).run(None, {"x": x})
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1]).all()


def test_an_operand_that_varies_by_pixel_stays_in_the_grouped_shape():
    text = """g (float[2, 8, 3, 5] x) => (y) { c = Conv(x, w)  rows = Reshape(c, grouped)
        i = InstanceNormalization(rows, scale, scale)  y = Mul(i, wide) }"""
    constants = {"w": random(8, 8, 1, 1), "scale": random(2), "wide": random(60)}
    with recorded_plans() as plans:
        check(parse(text, grouped=[0, 2, -1], **constants), {"x": random(2, 8, 3, 5)})
    assert "channel_sums" in kernel_names(plans[0])
