import numpy as np
import onnx
import pytest

import nxrt
from nxrt.tools import sweeps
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
        ("Abs", {"dtypes": ["float16"]}, "give shapes too"),
    ],
)
def test_mistakes_are_found_before_any_timing(subject, arguments, message):
    with pytest.raises(ValueError, match=message):
        nxrt.bench(subject, **arguments)
