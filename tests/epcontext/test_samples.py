"""A compiled model stores the variants that its samples need, and says when a run can compile."""

import json
from unittest import mock

import numpy as np
import pytest

import nxrt
from nxrt import target
from nxrt.errors import NxrtError
from nxrt.tools.cli import main
from tests.abi import process
from tests.epcontext.models import DENSE, WEIGHTS, feeds_for, load
from tests.support import assert_close, on_ort, parse, random, recorded_plans

# The partition with the axes lies behind one of ORT's nodes, and has weights.
AXES = parse(
    """g (float[N, 96] x, float[N] score, int64[1] axes) => (float[?, ?] y) {
        positions = NonZero(score)
        rows = Squeeze(positions, first)
        kept = Gather(x, rows)
        product = MatMul(kept, weights)
        y = ReduceSum(product, axes)
    }""",
    weights=WEIGHTS,
    first=np.array([0]),
)
FIXED = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")


def feeds(axis, rows=5):
    return {"x": random(rows, 96), "score": random(rows), "axes": np.array([axis])}


def plans_in(path, model, *feed_sets, **options):
    """How many variants these runs build."""
    session = load(str(path), **options)
    with recorded_plans() as plans:
        for each in feed_sets:
            assert_close(session.run(None, each), on_ort(model, each), tolerance=1e-4)
    return len(plans)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "compiled.onnx"


def test_without_samples_the_verdict_says_that_the_first_run_compiles(out):
    nxrt.compile(AXES, out)
    found = nxrt.compatibility(out)
    assert found.verdict == "prefer_recompilation" and "first run compiles" in found.reason
    assert plans_in(out, AXES, feeds(0)) == 1


@pytest.mark.parametrize("embed", [False, True])
def test_inputs_like_the_samples_compile_nothing(out, embed):
    nxrt.compile(AXES, out, embed=embed, samples=(feeds(axis) for axis in (0, 1, 0)))
    found = nxrt.compatibility(out)
    assert found.verdict == "optimal" and "a run compiles if" in found.reason
    assert plans_in(out, AXES, feeds(1, rows=9), feeds(0, rows=2)) == 0
    assert plans_in(out, AXES, feeds(-1), feeds(1), feeds(0)) == 1
    assert plans_in(out, AXES, feeds(1), stored_code="ignore") == 1


def test_a_variant_is_stored_beside_the_one_for_all_sizes(out):
    model = parse("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    usual, belying = ({"a": random(4), "b": random(size)} for size in (4, 1))
    nxrt.compile(model, out)
    assert "without samples" in nxrt.compatibility(out).reason
    assert plans_in(out, model, usual, belying) == 1
    nxrt.compile(model, out, samples=[belying])
    assert plans_in(out, model, usual, belying) == 0


def test_the_verdict_on_a_model_that_needs_one_variant(out):
    nxrt.compile(DENSE, out, samples=[feeds_for(DENSE, 3)])
    assert "Its samples compile nothing" in nxrt.compatibility(out).reason
    nxrt.compile(FIXED, out)
    assert nxrt.compatibility(out).reason.endswith(target.host().name)


def test_a_compiled_model_can_be_compiled_with_samples(out):
    nxrt.compile(AXES, first := out.with_name("first.onnx"), samples=[feeds(0)])
    nxrt.compile(first, out, samples=[feeds(0), feeds(1)])
    assert plans_in(out, AXES, feeds(0), feeds(1)) == 0


def test_a_new_process_runs_the_samples_without_the_compiler(out, tmp_path):
    nxrt.compile(AXES, out, samples=[feeds(1)])
    np.savez(tmp_path / "feeds.npz", **feeds(1))
    code = f"""
        import sys, numpy as np, nxrt
        [y] = nxrt.session({str(out)!r}).run(None, dict(np.load({str(tmp_path / "feeds.npz")!r})))
        print(y.shape, "nxrt.primitives" in sys.modules)
    """
    assert process.run(code, NXRT_CACHE_DIR=tmp_path / "empty") == "(5, 1) False"


@pytest.mark.slow
def test_samples_serve_a_level_that_cannot_run_here(out):
    runnable = {level.name for level in target.runnable()}
    foreign = next(name for name in target.LEVELS if name not in runnable)
    with recorded_plans() as plans:
        nxrt.compile(AXES, out, cpu=foreign, samples=[feeds(1)])
    assert plans and b";variants=sampled;" in out.read_bytes()
    assert plans_in(out, AXES, feeds(1)) == 1


def test_bad_samples_are_errors_and_leave_no_file(out):
    with pytest.raises(NxrtError, match=r"fails on samples\[1\].*ReduceSum"):
        nxrt.compile(AXES, out, samples=[feeds(0), feeds(7)])
    with pytest.raises(TypeError, match=r"samples=\[feeds\]"):
        nxrt.compile(AXES, out, samples=feeds(0))
    with pytest.raises(TypeError, match="must be a dict"):
        nxrt.compile(AXES, out, samples=[random(3)])
    with mock.patch("nxrt.ep.building.MAX_VARIANTS", 1):
        with pytest.raises(Exception, match="more than the 1 variants"):
            nxrt.compile(AXES, out, samples=[feeds(0), feeds(1)])
        assert list(out.parent.iterdir()) == []
        nxrt.compile(AXES, out, samples=[feeds(0)])


def test_the_command_takes_each_archive_as_a_sample(out, tmp_path, capsys):
    (source := tmp_path / "source.onnx").write_bytes(AXES.SerializeToString())
    np.save(tmp_path / "score.npy", np.ones(3, np.float32))
    words = ["compile", str(source), str(out), "--json", "-i", str(tmp_path / "score.npy")]
    for axis in 0, 1:
        np.savez(tmp_path / f"{axis}.npz", axes=[axis])
        words += ["-i", str(tmp_path / f"{axis}.npz")]
    assert main(words) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "optimal"
    assert plans_in(out, AXES, feeds(0), feeds(1)) == 0
    np.savez(tmp_path / "1.npz", unknown=[1])
    assert main(words) == 2 and "no input 'unknown'" in capsys.readouterr().err
