"""A large graph is planned once, and only the same graph on the same machine finds that plan."""

from unittest import mock

import numpy as np
import pytest

from nxrt.compiler import pipeline
from nxrt.epcontext import fingerprints, plan_cache
from nxrt.jit import loader, store
from tests import support
from tests.epcontext.models import WEIGHTS
from tests.support import parse, random


def model(weights=WEIGHTS, scale=0.5, axis=1):
    text = f"""g (float[N, 96] x) => (float[N, 70] y) {{
        scaled = Mul(weights, scale)
        product = MatMul(x, scaled)
        y = Softmax <axis = {axis}> (product)
    }}"""
    return parse(text, weights=weights, scale=np.float32(scale))


@pytest.fixture
def planned(monkeypatch):
    """Checks a model's results, and tells whether it had to be planned."""
    entries, read, write = {}, store.read, store.write
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 1)
    monkeypatch.setattr(store, "read", lambda x: entries.get(x) if "plan_" in x else read(x))
    monkeypatch.setattr(
        store,
        "write",
        lambda x, data: entries.update({x: data}) if "plan_" in x else write(x, data),
    )

    def check(model, **options):
        feeds = ({"x": random(rows, 96)} for rows in (3, 40))
        with mock.patch.object(pipeline, "plan_for_cpu", wraps=pipeline.plan_for_cpu) as plan:
            support.check(model, *feeds, **options)
        assert all(WEIGHTS[50, 3].tobytes() not in entry for entry in entries.values())
        return plan.called

    return check


def test_the_same_graph_is_planned_once(planned):
    assert [planned(model()) for _ in range(3)] == [True, False, False]


def test_whatever_can_change_a_plan_changes_its_key(planned):
    assert planned(model())
    assert planned(model(scale=0.25))
    assert planned(model(weights=WEIGHTS[::-1]))
    assert planned(model(axis=0))
    assert planned(model(), precision="bf16", tolerance=1e-1)
    assert planned(model(), cores=999)
    with mock.patch.object(fingerprints, "code_digest", return_value="other"):
        assert planned(model())
    assert not planned(model())


def test_a_plan_whose_kernel_has_left_the_cache_is_made_again(planned):
    assert planned(model())
    with mock.patch.object(
        plan_cache, "loader", is_loaded=lambda _: False, load_all=loader.load_all
    ):
        read = store.read
        with mock.patch.object(store, "read", lambda x: read(x) if "plan_" in x else None):
            assert planned(model())


def test_a_plan_with_guard_pages_is_kept_apart(planned, monkeypatch):
    for side, is_new in [("", True), ("after", True), ("before", True), ("", False)]:
        monkeypatch.setenv("NXRT_GUARD_PAGES", side)
        assert planned(model()) == is_new
