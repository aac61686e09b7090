"""A graph is claimed and planned once, and only the same graph and machine find the result."""

from unittest import mock

import numpy as np
import pytest

from nxrt.compiler import pipeline
from nxrt.compiler.claim import partition
from nxrt.epcontext import fingerprints, plan_cache
from nxrt.jit import cache, store
from tests import support
from tests.abi import process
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
    monkeypatch.setattr(store, "read", lambda x: entries.get(x) if "nxrt_" not in x else read(x))
    monkeypatch.setattr(
        store,
        "write",
        lambda x, data: entries.update({x: data}) if "nxrt_" not in x else write(x, data),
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
    with mock.patch.object(cache, "is_loaded", return_value=False):
        read = store.read
        with mock.patch.object(store, "read", lambda x: read(x) if "plan_" in x else None):
            assert planned(model())


def test_a_plan_with_guard_pages_is_kept_apart(planned, monkeypatch):
    for side, is_new in [("", True), ("after", True), ("before", True), ("", False)]:
        monkeypatch.setenv("NXRT_GUARD_PAGES", side)
        assert planned(model()) == is_new


def claimed(model, **options):
    """Whether the nodes had to be lowered to be claimed, and the op types that were declined."""
    with mock.patch.object(partition, "find_claims", wraps=partition.find_claims) as find:
        session, provider = support.mixed_session(model, **options)
    feeds = {"x": random(3, 96)}
    support.assert_close(session.run(None, feeds), support.on_ort(model, feeds))
    return find.called, [each.node.op_type for each in provider.declined]


def test_claims_are_found_once_for_each_graph_and_choice_of_ops(planned):
    assert [claimed(model()) for _ in range(2)] == [(True, []), (False, [])]
    assert claimed(model(weights=WEIGHTS[::-1])) == (False, [])
    assert claimed(model(axis=0)) == (True, [])
    for is_new in True, False:
        assert claimed(model(), claim="all", exclude_ops="Softmax") == (is_new, ["Softmax"])


def test_claims_are_found_again_if_a_large_constant_that_decided_them_differs(planned):
    def split(first):
        names = ", ".join(f"p{k}" for k in range(20))
        text = f"g (float[N, 96] x) => (float[N, ?] p0) {{ {names} = Split <axis = 1> (x, sizes) }}"
        return parse(text, sizes=np.int64([first, *[1] * 18, 78 - first]))

    assert [claimed(split(n))[0] for n in (5, 5, 6, 6)] == [True, False, True, False]


def test_a_warm_start_imports_no_op_even_for_small_partitions_and_bodies(tmp_path):
    text = """g (float[N] x, bool c) => (float[?] y) {
        y = If (c) <
            then_branch = t () => (float[?] a) { e = Exp(x)  a = Unique(e) },
            else_branch = f () => (float[?] b) { b = Neg(x) }>
    }"""
    (path := tmp_path / "m.onnx").write_bytes(parse(text).SerializeToString())
    script = f"""
        import sys, numpy as np, nxrt
        from nxrt.ep.sessions import intercepted
        made = []
        with intercepted(lambda provider: made.append(provider) or provider):
            session = nxrt.session({str(path)!r}, claim="all")
        [y] = session.run(None, dict(x=np.float32([1, 2]), c=np.array(False)))
        print(y, len(made[0].partitions), "nxrt.ops" in sys.modules)
    """
    runs = [process.run(script, NXRT_CACHE_DIR=tmp_path / "cache") for _ in range(2)]
    assert runs == ["[-1. -2.] 2 True", "[-1. -2.] 2 False"]


def test_the_variants_that_runs_need_are_planned_once(planned):
    reduction = parse("g (float[N, 96] x, int64[1] axes) => (y) { y = ReduceMax(x, axes) }")

    def plans(*axes):
        feeds = ({"x": random(3, 96), "axes": np.array([axis])} for axis in axes)
        with mock.patch.object(pipeline, "plan_for_cpu", wraps=pipeline.plan_for_cpu) as plan:
            support.check(reduction, *feeds)
        return plan.call_count

    assert [plans(0), plans(0), plans(1, 0), plans(1), plans(0, 1)] == [1, 0, 1, 0, 0]
    with mock.patch.object(plan_cache, "MOST_LATER", 2):
        assert [plans(-1), plans(-1)] == [1, 1]
