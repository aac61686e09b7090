"""Models that scikit-learn, LightGBM and XGBoost have fitted, as their converters write them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import nxrt
from tests.support import assignment, on_ort, random, session_options

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
FEATURES = 6


def data(rows, missing):
    """Feature 0 holds categories."""
    x = random(rows, FEATURES)
    x[:, 0] = np.random.default_rng(0).integers(0, 12, rows)
    y = x[:, 1] * x[:, 2] + x[:, 3] + 2 * np.isin(x[:, 0], [1, 4, 5, 9]) - 0.7
    if missing:
        x[random(rows, FEATURES, seed=1) > 1.3] = np.nan
    return x, y


def targets(y, kind):
    classes = np.digitize(y, [0] if kind == "binary" else [-1, 1])
    return {"values": y, "words": np.array(["low", "mid", "high"])[classes]}.get(kind, classes)


def assert_agrees(model, x):
    session = nxrt.session(model, session_options(optimize=True))
    left = {op for ops in assignment(session).get("CPUExecutionProvider", []) for op in ops}
    assert left <= {"ZipMap"}
    assert len(assignment(session)[nxrt.get_ep_name()]) == 1
    for feeds in ({"X": x}, {"X": x[:1]}):
        for got, wanted in zip(session.run(None, feeds), on_ort(model, feeds), strict=True):
            if isinstance(got, list):
                got, wanted = (np.array([[*row.values()] for row in y]) for y in (got, wanted))
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, 1e-4, 2e-5, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)


def boosted(name, estimator):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    types = [("X", FloatTensorType([None, FEATURES]))]
    return getattr(onnxmltools, f"convert_{name}")(estimator, initial_types=types)


@pytest.mark.parametrize("kind", ["values", "binary", "words"])
def test_lightgbm(kind):
    from lightgbm import LGBMClassifier, LGBMRegressor

    x, y = data(600, missing=True)
    family = LGBMRegressor if kind == "values" else LGBMClassifier
    estimator = family(n_estimators=8, num_leaves=9, min_data_per_group=5, n_jobs=1, verbose=-1)
    model = boosted("lightgbm", estimator.fit(x, targets(y, kind), categorical_feature=[0]))
    assert b"BRANCH_EQ" in model.SerializeToString()
    assert_agrees(model, data(300, missing=True)[0])


@pytest.mark.parametrize("kind", ["values", "binary", "classes"])
def test_xgboost(kind):
    from xgboost import XGBClassifier, XGBRegressor

    x, y = data(600, missing=True)
    estimator = (XGBRegressor if kind == "values" else XGBClassifier)(n_estimators=8, n_jobs=1)
    assert_agrees(boosted("xgboost", estimator.fit(x, targets(y, kind))), x)


def estimators():
    from sklearn import ensemble, svm
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    encoding = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), [0]), (StandardScaler(), [1, 2, 3])
    )
    return {
        "forest": (ensemble.RandomForestClassifier(10, random_state=0), "binary", True),
        "deep": (ensemble.ExtraTreesRegressor(5, random_state=0), "values", False),
        "words": (ensemble.RandomForestClassifier(5, random_state=0), "words", False),
        "imputed": (
            make_pipeline(SimpleImputer(), ensemble.GradientBoostingClassifier(n_estimators=8)),
            *("binary", True),
        ),
        "encoded": (make_pipeline(encoding, svm.SVR()), "values", False),
        "svc": (make_pipeline(StandardScaler(), svm.SVC()), "words", False),
    }


@pytest.mark.parametrize("name", ["forest", "deep", "words", "imputed", "encoded", "svc"])
def test_scikit_learn(name):
    from skl2onnx import to_onnx

    estimator, kind, missing = estimators()[name]
    x, y = data(400, missing)
    model = to_onnx(estimator.fit(x, targets(y, kind)), x[:1])
    assert_agrees(model, data(300, missing)[0])


def test_the_example(capsys):
    runpy.run_path(
        str(Path(__file__).parents[1] / "examples/fit_and_serve.py"), run_name="__main__"
    )
    theirs, ours = (line.split()[1] for line in capsys.readouterr().out.splitlines())
    assert theirs == ours
    assert float(ours.rstrip("%")) > 90
