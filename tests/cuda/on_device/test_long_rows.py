"""The threads and blocks that fold a row follow the sizes of each run."""

import numpy as np
import pytest

from nxrt.runtime import cuda
from tests.cuda.on_device.support import check, cuda_session, on_the_mock, sized
from tests.support import assert_close, on_ort, parse, random

pytestmark = pytest.mark.slow
GEOMETRY = cuda.devices()[0].geometry
THREADS, WARP = GEOMETRY.threads, GEOMETRY.warp
CUT_ROW, CUT_COLUMN = 4 * THREADS * WARP, 4 * WARP * WARP
"""The least lengths that are cut into parts."""
FEW_ROWS = GEOMETRY.resident // 4
FEW_COLUMNS, MANY_COLUMNS = FEW_ROWS * THREADS // WARP, GEOMETRY.processors * THREADS


def along(axis, body, kind="float", **constants):
    text = f"g (float[n, m] x) => ({kind}[?, ?] y) {{ {body.format(axis=axis)} }}"
    return parse(text, **constants, **({"axes": [axis]} if "axes" in body else {}))


def shapes(axis):
    """Either side of each threshold."""
    if axis == 0:
        lengths, counts, cut = (2 * WARP, CUT_COLUMN - 1), (FEW_COLUMNS,), CUT_COLUMN
        more = [(2 * WARP + 1, MANY_COLUMNS + i) for i in (-1, 0)]
    else:
        lengths, counts, cut = (min(16, WARP), WARP**2, CUT_ROW - 1), (FEW_ROWS,), CUT_ROW
        more = []
    pairs = [(n + i, 5) for n in lengths for i in (0, 1)] + [(1, 5), (cut + 3, 1), *more]
    pairs += [(cut + 1, n + i) for n in counts for i in (0, 1)] * sized(0, 1)
    return [pair if axis == 0 else pair[::-1] for pair in pairs]


def with_specials(shape, axis):
    x = random(*shape)
    rows = np.moveaxis(x, axis, 1)
    if min(rows.shape) > 1 and len(rows) >= 5:
        rows[0, -1], rows[1, -1], rows[2, :-1] = np.nan, np.inf, -np.inf
        rows[3, [rows.shape[1] // 2, -1]] = 9
    return x


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def centred(x, axis):
    return x - x.mean(axis, keepdims=True)


def first_largest(x, axis):
    """As in ORT, a NaN wins only at index 0."""
    return np.where(np.isnan(x), -np.inf, x).argmax(axis, keepdims=True)


@pytest.mark.parametrize(
    ("body", "function", "axis"),
    [
        ("y = Softmax<axis = {axis}>(x)", softmax, 1),
        ("y = Softmax<axis = {axis}>(x)", softmax, 0),
        ("y = ArgMax<axis = {axis}>(x)", first_largest, 1),
        ("mean = ReduceMean(x, axes)  y = Sub(x, mean)", centred, 1),
    ],
    ids=["softmax", "softmax of columns", "argmax", "norm"],
)
def test_either_side_of_each_threshold(body, function, axis):
    is_index = function is first_largest
    session = cuda_session(along(axis, body, "int64" if is_index else "float"))
    for shape in shapes(axis):
        x = with_specials(shape, axis)
        with np.errstate(invalid="ignore"):
            expected = function(x.astype(float), axis).astype(np.int64 if is_index else np.float32)
        assert_close(session.run(None, {"x": x}), [expected], terms=int(function is centred))


@pytest.mark.parametrize("axis", [0, 1])
def test_empty_rows_and_no_rows(axis):
    shapes = (0, 3), (3, 0), (0, CUT_ROW), (sized(CUT_ROW, CUT_COLUMN), 0)
    check(along(axis, "y = ReduceSum(x, axes)"), *({"x": random(*shape)} for shape in shapes))


@on_the_mock
@pytest.mark.parametrize(
    ("axis", "shape", "sharing"),
    [
        (1, (3, 16), [1]),
        (1, (3, 1024), [32]),
        (1, (3, 1280), [256]),
        (1, (9, 32768), [256]),
        (1, (8, 32768), [4 * 256, 4]),
        (1, (1, 2**21), [32 * 256, 32]),
        (0, (64, 9), [1]),
        (0, (96, 1024), [1]),
        (0, (96, 1023), [32]),
        (0, (2**15, 8), [32 * 32, 32]),
    ],
)
def test_how_many_threads_share_a_row(axis, shape, sharing, driver):
    """The mock has 4 processors. Added one by one, 2^21 equal terms would be off by 2%."""
    session, x = cuda_session(along(axis, "y = ReduceSum(x, axes)")), np.full(shape, 0.1, "f")
    modules = len(driver.modules)
    driver.work.clear()
    results = session.run(None, {"x": x})
    assert_close(results, [x.sum(axis, float, keepdims=True).astype("f")], 5e-6)
    assert len(driver.work) == len(sharing) and len(driver.modules) == modules
    assert driver.work[0].busiest == 4 * shape[axis] // sharing[0]


def test_a_reduction_that_all_rows_share_leaves_them_their_own_threads(driver):
    model = parse(
        """g (float[n, 40] x, float[3] few) => (float[n, 1] y) {
        peak = ReduceMax(few)  sums = ReduceSum(x, axes)  y = Mul(sums, peak) }""",
        axes=[1],
    )
    feeds = {"x": abs(random(sized(3, 100), 40)), "few": random(3)}
    assert_close(cuda_session(model).run(None, feeds), on_ort(model, feeds))
    assert not driver or driver.work[-1].busiest <= 4 * 4
