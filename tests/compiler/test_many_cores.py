"""Work that is divided for more cores than this machine may have."""

import numpy as np
import pytest

from nxrt.shape import dim
from tests.support import (
    Fixed,
    assert_all_on_nxrt,
    assert_close,
    mixed_session,
    nxrt_session,
    on_ort,
    one_node,
    random,
    recorded_plans,
)

CASES = {
    "constant": ("MatMul", [random(250, 300), Fixed(random(300, 70))], {}),
    "two inputs": ("MatMul", [random(901, 30), random(30, 70)], {}),
    "winograd": ("Conv", [random(1, 64, 26, 27), Fixed(random(70, 64, 3, 3))], {"pads": [1] * 4}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_narrow_product_gives_most_cores_work_and_the_same_sums(case):
    op, inputs, attributes = CASES[case]
    model, feeds = one_node(op, *inputs, **attributes)
    alone = nxrt_session(model, cores=1).run(None, feeds)
    assert_close(alone, on_ort(model, feeds))
    with recorded_plans() as plans:
        shared = nxrt_session(model, cores=32).run(None, feeds)
    np.testing.assert_array_equal(shared, alone)
    launches = (launch for wave in plans[0] for launch in wave)
    [product] = (x for x in launches if x.closure.kernel.spec)
    assert dim.typical(product.items) >= 24


def assert_same_on_any_cores(model, feed_sets):
    alone, *others = (nxrt_session(model, cores=cores) for cores in (1, 3, 16, 61))
    for feeds in feed_sets:
        expected = alone.run(None, feeds)
        assert_close(expected, on_ort(model, feeds))
        for session in others:
            np.testing.assert_array_equal(session.run(None, feeds), expected)


@pytest.mark.parametrize("columns", [7, 70])
def test_every_number_of_rows(columns):
    model, _ = one_node("MatMul", random(1, 300), Fixed(random(300, columns)), symbolic=True)
    counts = (*range(20), 49, 143, 144, 145, 1000)
    assert_same_on_any_cores(model, ({"x0": random(rows, 300)} for rows in counts))


def test_every_number_of_winograd_tiles():
    weights = Fixed(random(70, 64, 3, 3))
    for height in (4, 9, 13, 30):
        model, feeds = one_node("Conv", random(1, 64, height, 27), weights, pads=[1] * 4)
        assert_same_on_any_cores(model, [feeds])


@pytest.mark.parametrize(
    ("threads", "given", "cores"), [(3, {}, 3), (0, {}, 8), (9, {}, 9), (3, {"cores": 5}, 5)]
)
def test_work_is_divided_for_the_sessions_threads(threads, given, cores, monkeypatch):
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "8")
    model, feeds = one_node("MatMul", random(40, 30), Fixed(random(30, 20)))
    session, provider = mixed_session(model, threads, **given)
    assert_all_on_nxrt(session)
    assert_close(session.run(None, feeds), on_ort(model, feeds))
    assert provider.device.target.cores == cores
