"""CumSum, CumProd, TopK and Det."""

import numpy as np
import pytest

from tests.support import Fixed, assert_close, check, nxrt_session, on_reference, one_node, random
from tests.versions import needs_opset

SHAPES = [(0, 3, 2), (2, 0, 3), (1, 1, 1), (3, 5, 7), (1, 19, 37), (2, 3, 1100)]


def scanned(function, x, axis, exclusive, reverse):
    wide = x.astype(np.float32) if x.dtype == np.float16 else x
    wide = np.moveaxis(wide, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        wide = np.concatenate([np.full_like(wide[:1], function.identity), wide[:-1]])
    y = function.accumulate(wide, dtype=wide.dtype)[:: -1 if reverse else 1]
    return np.moveaxis(y, 0, axis).astype(x.dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "axis", "exclusive", "reverse"),
    [
        ("CumSum", np.float32, -1, 0, 0),
        ("CumSum", np.float32, 1, 0, 0),
        ("CumSum", np.float16, 2, 1, 1),
        ("CumSum", np.int64, -1, 1, 0),
        ("CumSum", np.uint32, 0, 1, 1),
        pytest.param("CumProd", np.float64, 2, 0, 1, marks=needs_opset(26)),
        pytest.param("CumProd", np.int32, -2, 1, 0, marks=needs_opset(26)),
        pytest.param("CumProd", np.uint64, 2, 0, 0, marks=needs_opset(26)),
    ],
)
def test_scans_round_as_a_plain_loop_does(name, dtype, axis, exclusive, reverse):
    inputs = [random(*shape, dtype=dtype) for shape in SHAPES]
    options = {"exclusive": exclusive, "reverse": reverse}
    function, opset = (np.add, 14) if name == "CumSum" else (np.multiply, 26)
    model, _ = one_node(name, inputs[0], Fixed(axis), opset=opset, symbolic=True, **options)
    session = nxrt_session(model)
    for x in inputs:
        expected = scanned(function, x, axis, **options)
        np.testing.assert_array_equal(session.run(None, {"x0": x})[0], expected, strict=True)


def test_the_axis_may_arrive_at_run_time():
    model, feeds = one_node("CumSum", random(4, 9), np.array(0, np.int32))
    session = check(model, feeds, feeds | {"x1": np.array(-1, np.int32)})
    with pytest.raises(Exception, match=r"CumSum node 'subject'.*axis 2 is out of range"):
        session.run(None, feeds | {"x1": np.array(2, np.int32)})


@pytest.mark.parametrize(
    ("dtype", "largest", "axis"),
    [
        (np.float32, 1, -1),
        (np.float32, 0, 0),
        (np.float16, 1, 1),
        (np.float64, 0, 1),
        (np.int8, 0, 1),
        (np.int64, 1, 1),
        (np.uint64, 0, 1),
    ],
)
def test_top_k_at_every_size_with_ties(dtype, largest, axis):
    options = {"outputs": 2, "symbolic": True, "largest": largest, "axis": axis}
    model, _ = one_node("TopK", random(1, 1, dtype=dtype), np.array([1]), **options)
    rng, feeds = np.random.default_rng(0), []
    for length in (1, 2, 15, 16, 17, 33, 100, 1000, 3001):
        x = rng.integers(-length // 2, length // 2 + 1, (5, length)).astype(dtype)
        x[1].sort()
        x[2] = x[1, ::-1]
        for k in {1, length, *rng.integers(1, length + 1, 2), min(length, 10)}:
            feeds.append({"x0": np.moveaxis(x, 1, axis).copy(), "x1": np.array([k])})
    check(model, *feeds, oracle=on_reference, tolerance=0)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_ranks_nan_highest_and_zeros_equal(largest):
    x = np.tile(np.array([0.0, -np.nan, -0.0, np.inf, -np.inf, np.nan, -1], np.float32), (1, 9))
    model, _ = one_node("TopK", x, np.array([1]), outputs=2, largest=largest)
    check(model, *({"x0": x, "x1": np.array([k])} for k in (3, 30, 63)), oracle=on_reference)


def test_top_k_of_nothing_and_of_too_much():
    model, feeds = one_node("TopK", random(3, 4), np.array([0]), outputs=2, symbolic=True)
    session, no_rows = check(model, feeds), {"x0": random(0, 4), "x1": np.array([2])}
    # ORT 1.24's own TopK would divide by the number of rows.
    assert_close(session.run(None, no_rows), [random(0, 2), random(0, 2, dtype=np.int64)])
    for k in (5, -1):
        with pytest.raises(Exception, match=f"TopK node 'subject'.*top {k} of 4"):
            session.run(None, feeds | {"x1": np.array([k])})


def test_top_k_before_opset_10():
    check(*one_node("TopK", random(3, 40), outputs=2, opset=9, k=5))


@pytest.mark.parametrize(
    ("dtype", "bound"), [(np.float16, 2e-3), (np.float32, 1e-3), (np.float64, 1e-11)]
)
def test_determinants(dtype, bound):
    session = nxrt_session(one_node("Det", random(1, 1, 1, dtype=dtype), symbolic=True)[0])
    for size in (0, 1, 2, 3, 7, 8, 9, 17, 40):
        x = (random(4, size, size) * (np.e / max(size, 1)) ** 0.5).astype(dtype)
        x[0, :1, :1] = 0
        x[1, :, size // 2 :] = 0
        [y] = session.run(None, {"x0": x})
        assert y.dtype == dtype
        np.testing.assert_allclose(
            y, np.linalg.det(x.astype(np.float64)), rtol=bound, atol=bound / 1e3
        )
    with pytest.raises(Exception, match=r"Det node 'subject'.*not square"):
        session.run(None, {"x0": random(1, 2, 3, dtype=dtype)})


def test_a_determinant_survives_large_pivots_and_keeps_nan():
    x = np.stack([np.diag([1e30, 1e30, 1e-30, 1e-30]), np.eye(4)]).astype(np.float32)
    x[1, :2, 0] = 0, np.nan
    model, feeds = one_node("Det", x)
    np.testing.assert_allclose(nxrt_session(model).run(None, feeds)[0], [1, np.nan], rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "largest"), [(np.float32, 1), (np.float64, 0), (np.uint8, 0)], ids=str
)
def test_top_k_of_many_short_rows(dtype, largest):
    """Both sides of 16 rows and of 192 elements, from which rows no longer share a vector."""
    options = {"outputs": 2, "symbolic": True, "largest": largest}
    model, _ = one_node("TopK", random(1, 1, dtype=dtype), np.array([1]), **options)
    rng, feeds = np.random.default_rng(0), []
    for rows, length in [(15, 4), (16, 1), (17, 4), (1000, 9), (47, 192), (47, 193)]:
        x = rng.integers(0, length + 1, (rows, length)).astype(dtype)
        if x.dtype.kind == "f":
            x.flat[::11], x.flat[::13] = np.nan, -np.inf
        feeds += [{"x0": x, "x1": np.array([k])} for k in {1, min(length, 9), length}]
    check(model, *feeds, oracle=on_reference, tolerance=0)
