import os
import threading
from unittest import mock

import numpy as np
import onnx
import pytest

import nxrt
from nxrt.tools import sweeps
from nxrt.tools.bench import Measurement, Speedup
from nxrt.tools.bench.subject import Loading
from tests.support import on_reference, random
from tests.tools import models


def test_sweeps_a_model():
    found = nxrt.bench(models.layer(), dims={"N": [1, 7]}, threads=1, seconds=0.01, strict=True)
    assert [(x["N"], x["engine"]) for x in found.rows] == [
        (size, engine) for size in (1, 7) for engine in ("ort", "nxrt")
    ]
    assert len({tuple(row) for row in found.rows}) == 1
    for row in found.rows[1::2]:
        assert (row["claimed"], row["failure"]) == (1, None) and row["error"] < 1e-6
        assert row["speedup_low"] <= row["speedup"] <= row["speedup_high"]
    assert "N=7" in str(found) and "<svg" in found._repr_html_()


@pytest.mark.parametrize(
    ("seconds", "warm", "cold", "runs", "shown"),
    [
        (0.25, 3, None, (3, None), "3 runs"),
        (0.25, 0.5, 10, (0, 12), "12 runs"),
        (0.25, 0.5, None, (0, None), "at once"),
        (2, 0.5, 10, (None, None), "never"),
    ],
)
def test_it_counts_the_runs_that_pay_for_the_start(seconds, warm, cold, runs, shown):
    def measured(seconds, *starts, **rest):
        loadings = (x and Loading(x / 2, x / 2, None, 0, 0, False) for x in starts)
        return Measurement("", None, *loadings, seconds=seconds, **rest)

    ours = measured(seconds, warm, cold, speedup=Speedup.of([seconds], [1]))
    with mock.patch("nxrt.tools.benchmarking.compare", return_value=[measured(1, 1), ours]):
        found = nxrt.bench(models.layer(), threads=1)
    assert (found.rows[1]["payback_runs"], found.rows[1]["cold_payback_runs"]) == runs
    assert shown in str(found) and shown in found._repr_html_()


@pytest.fixture
def defining():
    with mock.patch.dict(nxrt.custom_ops._defined):
        yield


def test_times_a_decorated_function_against_its_reference(defining):
    op = nxrt.elementwise("my", "F", reference=lambda a, b, k: k * a - b)(
        lambda a, b, *, k=2.0: k * a - b
    )
    nxrt.elementwise("my", "F")(lambda a, b: a)
    found = nxrt.bench(op, shapes=[(4,), (50, 2)], threads=1, seconds=0.01)
    assert [(x["engine"], x["failure"]) for x in found.rows] == [
        ("reference", None),
        ("nxrt", None),
    ] * 2
    for row, size in zip(found.rows[1::2], (4, 100), strict=True):
        assert row["claimed"] == 1 and row["error"] < 1e-6
        assert (row["elements"], row["bytes"], row["flops"]) == (2 * size, 12 * size, 2 * size)
        assert row["memory_seconds"] == pytest.approx(12 * size / row["peak_gbps"] / 1e9)
    page = found._repr_html_()
    assert all(
        x in page for x in ("input elements", "reference at 200", "memory, ", "arithmetic, ")
    )


@pytest.mark.slow
def test_any_callable_is_an_engine(defining):
    halved = nxrt.elementwise("my", "Other")(lambda x: abs(x) / 2)
    gain = 3
    engines = [np.abs, "numpy.fabs", lambda x: gain * abs(x), lambda x: x.nope, halved, "nxrt"]
    rows = nxrt.bench("Abs", shapes=[(9,)], engines=engines, threads=1, seconds=0.01).rows
    assert [x["engine"] for x in rows[:3]] == ["numpy.absolute", "numpy.fabs", "<lambda>"]
    assert [x["error"] for x in rows] == pytest.approx([None, 0, 2, None, 0.5, 0], abs=1e-6)
    assert "AttributeError" in rows[3]["failure"]


@pytest.mark.slow
def test_a_callable_gets_constants_attributes_threads_and_a_models_inputs(defining):
    def gemm(a, b, *, alpha):
        assert os.environ["OPENBLAS_NUM_THREADS"] == "2"
        return alpha * a @ b

    arguments = {"shapes": [[(2, 4), random(4, 3)]], "attributes": {"alpha": 2.0}, "seconds": 0.01}
    timed = nxrt.bench("Gemm", engines={"mine": gemm, "theirs": "ort"}, threads=2, **arguments)
    assert timed.rows[0]["engine"] == "mine" and timed.rows[1]["error"] < 1e-6
    timed = nxrt.bench(models.layer(), engines=["ort", models.layer_output], seconds=0.01)
    assert timed.rows[1]["error"] < 1e-6
    alone = nxrt.bench(nxrt.elementwise("my", "F")(lambda x: -x), {"x": random(3)}, seconds=0.01)
    assert [x["engine"] for x in alone.rows] == ["nxrt"] and "give the op a reference=" in str(
        alone
    )


def test_an_engine_that_fails_is_reported():
    found = nxrt.bench(
        "Abs", shapes=[(3,)], threads=1, seconds=0.01, strict=True, exclude_ops="Abs"
    )
    assert [row["failure"] is None for row in found.rows] == [True, False]
    assert "nxrt failed on float32 [3]" in str(found) and "<svg" not in found._repr_html_()


def test_an_op_sweeps_shapes_and_dtypes_with_constants():
    weights = random(4, 3)
    shapes = [[(2, 4), weights], [(5, 4), (4, 6)]]
    cases = list(sweeps.op_cases("Gemm", shapes, ["float32", np.float64], {"alpha": 2.0}, 21))
    assert [case.label for case in cases] == [
        f"{dtype} {sizes}"
        for dtype in ("float32", "float64")
        for sizes in ("[2, 4] [4, 3]", "[5, 4] [4, 6]")
    ]
    [y] = on_reference(onnx.load_from_string(cases[2].model), cases[2].feeds)
    np.testing.assert_allclose(y, 2 * cases[2].feeds["x0"] @ weights.astype(np.float64))


@pytest.mark.parametrize(
    ("subject", "arguments", "message"),
    [
        ("Nope", {"shapes": [(2,)]}, "has no op 'Nope'"),
        ("Abs", {"shapes": (2, 3)}, "a list of cases"),
        ("Abs", {"shapes": []}, "at least one value"),
        ("Abs", {"shapes": [(2,)], "dtypes": "float99"}, "'float99' is not one"),
        ("Abs", {"shapes": [(2,)], "engines": ["ort"]}, "two or more"),
        ("Abs", {"shapes": [(2,)], "clam": "all"}, "unknown provider option"),
        ("Abs", {"shapes": [(2,)], "engines": ["ort", 3]}, "a name or a callable"),
        ("Abs", {"shapes": [(2,)], "engines": ["ort", "numpy.nope"]}, "cannot find the engine"),
        ("Abs", {"shapes": [(2,)], "engines": ["ort", "reference"]}, "defined with reference="),
        ("Abs", {"shapes": [(2,)], "engines": ["ort", threading.Lock().locked]}, "cannot send"),
        ("Abs", {"dtypes": ["float16"]}, "give shapes too"),
    ],
)
def test_mistakes_are_found_before_any_timing(subject, arguments, message):
    with pytest.raises(ValueError, match=message):
        nxrt.bench(subject, **arguments)
