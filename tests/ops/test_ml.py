"""The ops of ai.onnx.ml, against ORT."""

import numpy as np
import pytest

from tests import support
from tests.support import random

ML = {"domain": "ai.onnx.ml", "symbolic": True}
LINEAR = {"coefficients": random(15).tolist(), "intercepts": random(3).tolist()}
CLASSIFIER = {**LINEAR, "classlabels_ints": [7, -1, 40], "outputs": 2}


@pytest.mark.parametrize(
    ("op_type", "dtype", "attributes"),
    [
        ("Scaler", np.float32, {"offset": random(5).tolist(), "scale": random(5, seed=1).tolist()}),
        ("Scaler", np.int64, {"offset": [0.5], "scale": [3.0]}),
        ("Normalizer", np.float32, {"norm": "MAX"}),
        ("Normalizer", np.int32, {"norm": "L1"}),
        ("Normalizer", np.float64, {"norm": "L2"}),
        ("Binarizer", np.float32, {"threshold": 0.3}),
        ("Imputer", np.float32, {"imputed_value_floats": random(5).tolist()}),
        ("Imputer", np.int64, {"imputed_value_int64s": [42], "replaced_value_int64": 3}),
        ("LinearRegressor", np.float32, {**LINEAR, "targets": 3}),
        ("LinearClassifier", np.float32, {**CLASSIFIER, "post_transform": "SOFTMAX"}),
        ("LinearClassifier", np.float64, {**CLASSIFIER, "post_transform": "LOGISTIC"}),
        ("LinearClassifier", np.int64, CLASSIFIER),
    ],
)
def test_against_ort(op_type, dtype, attributes):
    x = random(21, 5, dtype=dtype)
    x[3] = 0
    model, feeds = support.one_node(op_type, x, **ML, **attributes)
    support.check(model, feeds, {"x0": x[:1]})


@pytest.mark.parametrize("shape", [(6,), (2, 3, 6)])
def test_feature_extraction(shape):
    x, indices = random(*shape), np.array([[5, 0], [0, 2]])
    model, feeds = support.one_node("ArrayFeatureExtractor", x, indices, **ML)
    session = support.check(model, feeds)
    for bad in (indices + 1, indices - 1):
        with pytest.raises(Exception, match="'subject': an index is out of range"):
            session.run(None, {**feeds, "x1": bad})


def test_the_wrong_number_of_features_is_an_error():
    model, feeds = support.one_node("LinearRegressor", random(2, 4), **ML, **LINEAR, targets=3)
    with pytest.raises(Exception, match="'subject': cannot multiply"):
        support.nxrt_session(model).run(None, feeds)
