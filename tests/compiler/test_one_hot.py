"""A product with one-hot rows is a lookup."""

import numpy as np
import pytest

from tests.support import check, kernel_names, parse, random, recorded_plans

WEIGHTS = random(9, 16)
LABELS = np.array([[0, 8, 3, 9, 10], [-1, -9, -10, 2, 2**31 - 1]], np.int32)
COMPARED = """column = Unsqueeze(x, axes)  is_class = Equal(column, classes)
    hot = Cast<to = 1>(is_class)"""
ONE_HOT = "wide = Cast<to = 7>(x)  hot = OneHot(wide, depth, values)"


def looks_up(nodes, w=WEIGHTS, classes=range(9), values=(0, 1), **options):
    model = parse(
        f"g (int32[n, m] x) => (y) {{ {nodes}  p = MatMul(hot, w)  y = Add(p, bias) }}",
        w=w, bias=random(16), axes=np.array([2]), classes=np.array(classes, np.int32),
        depth=np.array(9), values=np.array(values, np.float32),
    )  # fmt: skip
    with recorded_plans() as plans:
        check(model, {"x": LABELS}, {"x": LABELS[:1, :1]}, **options)
    return not any("matmul" in name for name in kernel_names(plans[0]))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("nodes", [COMPARED, ONE_HOT])
def test_one_hot_rows_are_looked_up(nodes, optimize):
    assert looks_up(nodes, optimize=optimize)


def test_classes_may_start_anywhere():
    assert looks_up(COMPARED, classes=range(-1, 8))


@pytest.mark.parametrize("number", [np.inf, np.nan])
def test_a_weight_that_is_not_finite_reaches_every_row(number):
    w = WEIGHTS.copy()
    w[4, 7] = number
    assert not looks_up(COMPARED, w)


def test_other_rows_are_multiplied():
    assert not looks_up(COMPARED, classes=[0, 0, *range(2, 9)])
    assert not looks_up(ONE_HOT, values=(0.5, 1))
    assert not looks_up(ONE_HOT, values=(0, 2))
