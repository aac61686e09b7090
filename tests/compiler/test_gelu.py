"""A GELU that is spelled out becomes one function, and what only resembles it does not."""

import numpy as np
import pytest

from tests.support import check, parse, random, recorded_plans

NUMBERS = {
    "half": 0.5, "one": 1, "two": 2, "three": 3, "root": 2**0.5, "inverse_root": 0.5**0.5,
    "rough": 1.414, "slope": (2 / np.pi) ** 0.5, "cubic": 0.044715,
}  # fmt: skip
X = np.append(random(61) * 3, np.float32([0, np.nan, np.inf, -np.inf, 1e20, -1e20]))
ERF = "u = Div(x, root)  f = Erf(u)"
POWER = "c = Pow(x, three)  t = Mul(c, cubic)  s = Add(x, t)  u = Mul(s, slope)  f = Tanh(u)"
PRODUCTS = """a = Mul(cubic, x)  b = Mul(x, a)  t = Mul(x, b)  s = Add(x, t)  u = Mul(slope, s)
    f = Tanh(u)"""
HALF_LAST = "g = Add(f, one)  h = Mul(x, g)  y = Mul(h, half)"


def is_recognised(curve, rest):
    constants = {name: np.array(number, np.float32) for name, number in NUMBERS.items()}
    model = parse(f"g (float[n] x, float[n] z) => (y) {{ {curve}  {rest} }}", **constants)
    with recorded_plans() as plans:
        check(model, {"x": X, "z": random(len(X))}, terms=0.1)
    return any("gelu" in x.closure.kernel.source for wave in plans[0] for x in wave)


@pytest.mark.parametrize(
    ("curve", "rest"),
    [
        (ERF, HALF_LAST),
        (ERF, "g = Add(one, f)  h = Mul(half, x)  y = Mul(g, h)"),
        ("u = Mul(inverse_root, x)  f = Erf(u)", "g = Add(f, one)  h = Mul(x, g)  y = Div(h, two)"),
        (POWER, HALF_LAST),
        (PRODUCTS, "g = Add(one, f)  h = Mul(half, g)  y = Mul(x, h)"),
    ],
)
def test_each_spelling_is_recognised(curve, rest):
    assert is_recognised(curve, rest)


@pytest.mark.parametrize(
    ("curve", "rest"),
    [
        ("u = Div(x, rough)  f = Erf(u)", HALF_LAST),
        ("u = Div(z, root)  f = Erf(u)", HALF_LAST),
        ("u = Div(x, root)  f = Tanh(u)", HALF_LAST),
        (ERF, "g = Add(f, two)  h = Mul(x, g)  y = Mul(h, half)"),
        (ERF, "g = Add(f, one)  h = Mul(x, g)  y = Mul(h, three)"),
    ],
)
def test_other_functions_are_left_alone(curve, rest):
    assert not is_recognised(curve, rest)
